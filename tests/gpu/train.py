"""train.py WORKERS STEPS: a rank on NCCL, which its loader holds up. Its losses repeat exactly."""

import io
import json
import multiprocessing
import os
import sys

import numpy as np
import torch
from PIL import Image
from torchvision import transforms


class Photos(torch.utils.data.Dataset):
    def __init__(self, count):
        file = io.BytesIO()
        coarse = np.random.default_rng(0).integers(0, 256, (60, 80, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((640, 480)).save(file, "JPEG")
        self.jpeg, self.count = file.getvalue(), count
        self.augment = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.augment(Image.open(io.BytesIO(self.jpeg))).flatten(), index % 10


def main():
    workers, steps = map(int, sys.argv[1:])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3 * 32 * 32, 10).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses, pinned, most_workers = [], True, 0
    for images, labels in torch.utils.data.DataLoader(
        Photos(64 * steps), 64, num_workers=workers, pin_memory=True
    ):
        pinned &= images.is_pinned()
        most_workers = max(most_workers, len(multiprocessing.active_children()))
        loss = torch.nn.functional.cross_entropy(model(images.cuda(non_blocking=True)), labels.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if len(losses) == 1:
            print("training", flush=True)
    threads = torch.get_num_threads()
    print(json.dumps({"losses": losses, "pinned": pinned, "most_workers": most_workers, "threads": threads}))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
