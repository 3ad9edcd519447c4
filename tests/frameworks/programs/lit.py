"""Lightning's own launch: this process becomes rank 0, and starts rank 1."""

import lightning
import probe
import regression
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.losses = regression.network(), []

    def train_dataloader(self):
        return regression.loader(self.global_rank)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def on_train_end(self):
        probe.hold(f"rank {self.global_rank}", self.losses)


lightning.seed_everything(0)
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True).fit(Module())
