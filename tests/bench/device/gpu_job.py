"""Trains a timm ResNet-50 on augmented JPEGs, on an NVIDIA card. It takes orders as job.py does."""

import io
import json
import multiprocessing
import sys
import time
import warnings

import numpy as np
import timm
import torch
from job import start_side_work
from PIL import Image
from torchvision import transforms

BATCH = 64


class Photos(torch.utils.data.Dataset):
    """JPEGs of ImageNet's usual size, with its usual augmentation."""

    def __init__(self):
        coarse = np.random.default_rng(0).integers(0, 256, (94, 125, 3), dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(coarse).resize((500, 375), Image.BICUBIC).save(file, "JPEG", quality=90)
        self.jpeg = file.getvalue()
        steps = [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.PILToTensor(),
        ]
        self.augment = transforms.Compose(steps)

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return self.augment(Image.open(io.BytesIO(self.jpeg))), index % 1000


class Trainer:
    def __init__(self):
        self.model = timm.create_model("resnet50").to("cuda", memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001, momentum=0.9)

    def step(self, images, labels):
        images = images.to("cuda", non_blocking=True, memory_format=torch.channels_last) / 255
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(self.model(images), labels.to("cuda", non_blocking=True))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def calibrate(trainer, photos):
    """The time of a step whose batch is already on the card. The device counts as fully busy at that pace."""
    batch = [part.to("cuda") for part in torch.utils.data.default_collate([photos[0]] * BATCH)]
    times = []
    for _ in range(50):
        start = time.perf_counter()
        trainer.step(*batch)
        times.append(time.perf_counter() - start)
    return {"step": float(np.median(times))}


def train(work, costs, trainer, photos):
    side_work, ends = start_side_work(work["side_children"], sys.maxsize), []
    start = time.perf_counter()
    for batch in torch.utils.data.DataLoader(photos, BATCH, num_workers=work["workers"], pin_memory=True):
        trainer.step(*batch)
        ends.append(time.perf_counter() - start)
        if ends[-1] > ends[0] + work["seconds"]:
            workers = len(multiprocessing.active_children()) - len(side_work)
            break
    for child in side_work:
        child.kill()
        child.join()
    return {"ends": [end - ends[0] for end in ends], "workers": workers, "step_seconds": costs["step"]}


def main():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    multiprocessing.set_start_method("fork")
    trainer, photos = Trainer(), Photos()
    for line in sys.stdin:
        order = json.loads(line)
        answer = (
            calibrate(trainer, photos)
            if order is None
            else train(order["work"], order["costs"], trainer, photos)
        )
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
