"""A few steps of training in Paddle."""

import paddle
import probe

paddle.seed(0)
model, inputs = paddle.nn.Linear(256, 256), paddle.randn([256, 256])
optimizer = paddle.optimizer.SGD(0.1, model.parameters())
for _ in range(3):
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
probe.hold("main", loss.item())
