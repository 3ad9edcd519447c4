"""Tuning with timm, accelerate and Lightning. Each test is skipped where its framework is not installed."""

import hashlib
import os

import numpy as np
import pytest
import torch
from loaders.samples import Samples, seed_everything, tuned, workers_now


def test_a_resnet_sees_the_same_photos_across_1000_changes(counts, capsys, tmp_path):
    timm = pytest.importorskip("timm")
    from PIL import Image
    from torchvision.datasets import ImageFolder

    chance = np.random.default_rng(0)
    for number in range(200):
        (folder := tmp_path / str(number % 4)).mkdir(exist_ok=True)
        coarse = Image.fromarray(chance.integers(0, 256, (12, 16, 3), dtype=np.uint8))
        coarse.resize((160, 120)).save(folder / f"{number}.jpg")
    augment = timm.data.create_transform(32, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.25)
    photos = ImageFolder(tmp_path, augment)

    def train(own, enough):
        """Returns each step's batch and loss, and how often the workers that run have changed."""
        seed_everything()
        model = timm.create_model("test_resnet", num_classes=4, drop_rate=0.1)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        loader = (
            tuned(photos, own, 2, shuffle=True, prefetch_factor=1)
            if own
            else tuned(photos, 0, 2, shuffle=True)
        )
        steps, changes, workers = [], 0, 0
        while not enough(len(steps), changes):
            for images, labels in loader:
                optimizer.zero_grad()
                (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
                optimizer.step()
                steps.append((hashlib.sha256(images.numpy()).digest(), labels.tolist(), loss.item()))
                before, workers = workers, len(workers_now())
                changes += workers != before
        return steps, changes

    counts(1, 2, 1, 3, 2, 4, 2)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        changing, _ = train(1, lambda _, changes: changes >= 1000)
        counts(0)
        steady, changes = train(0, lambda steps, _: steps >= len(changing))
    finally:
        torch.set_num_threads(threads)
    assert changes == 0 and changing == steady
    assert len({step[0] for step in steady}) == len(steady)
    assert capsys.readouterr().err == ""


def same_with_any_count(counts, run):
    """run() returns a batch and the number of workers for each step."""
    counts(0)
    expected = run()
    counts(1, 3, 2)
    seen = run()
    assert [step[0] for step in seen] == [step[0] for step in expected]
    assert max(step[1] for step in seen) > max(step[1] for step in expected)
    assert sorted(index for step in seen for index in step[0][0]) == sorted(2 * list(range(160)))


@pytest.mark.parametrize("own", [0, 1])
@pytest.mark.parametrize("seedable", [False, True])
def test_accelerate(counts, capsys, own, seedable):
    accelerate = pytest.importorskip("accelerate")

    def run():
        seed_everything()
        options = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable)
        loader = accelerate.Accelerator(dataloader_config=options).prepare(
            tuned(Samples(), own, shuffle=True)
        )
        return [([part.tolist() for part in batch], len(workers_now())) for _ in range(2) for batch in loader]

    same_with_any_count(counts, run)
    assert "allot:" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("own", [0, 1])
def test_lightning(counts, capsys, monkeypatch, own):
    lightning = pytest.importorskip("lightning")
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed there.

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.steps = torch.nn.Linear(4, 1), []

        def training_step(self, batch):
            self.steps.append(([part.tolist() for part in batch], len(workers_now())))
            return self.layer(batch[1].float()).sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return tuned(Samples(), own, shuffle=True)

        def val_dataloader(self):
            return tuned(Samples(8), own)

    def run():
        lightning.seed_everything(0, workers=True)
        lightning.Trainer(max_epochs=2, barebones=True).fit(model := Model())
        return model.steps

    same_with_any_count(counts, run)
    assert "allot:" not in capsys.readouterr().err
