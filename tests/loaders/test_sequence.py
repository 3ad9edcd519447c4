"""A tuned loader yields the same batches, whatever the number of workers and whenever it changes."""

import importlib
import random
import sys
import zipfile

import numpy as np
import pytest
import torch
from loaders.samples import Samples, seed_everything, train, tuned, workers_now
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

CHANGING = (1, 3, 0, 2, 4, 1)
NOISE = np.random.default_rng(1)


def same_for_every_count(counts, capsys, make_loader, owns=(0, 1, 3), **options):
    """Returns what the loop saw."""
    counts(0)
    expected, _ = train(make_loader(owns[0]), **options)
    counts(*CHANGING)
    for own in owns:
        seen, workers = train(make_loader(own), **options)
        assert seen == expected
        assert len(set(workers)) > 1
    assert capsys.readouterr().err == ""
    return expected


def test_random_augmentations_repeat_for_a_seed_and_never_otherwise(counts, capsys):
    seen = same_for_every_count(counts, capsys, lambda own: tuned(Samples(), own, shuffle=True))
    for epoch in (seen[:40], seen[40:]):
        assert sorted(index for batch in epoch for index in batch[0]) == list(range(160))
    seen += train(tuned(Samples(), 0, shuffle=True), seed=1)[0]
    for library in range(4):
        draws = [sample[library] for batch in seen for sample in batch[1]]
        assert len(set(draws)) >= len(draws) - 2  # A float32 may come twice by chance.


def test_samples_come_in_stock_order(counts):
    counts(*CHANGING)
    for own in (0, 2):
        orders = []
        for loader in (DataLoader(Samples(), 4, True, num_workers=own), tuned(Samples(), own, shuffle=True)):
            seed_everything()
            orders.append([batch[0].tolist() for batch in loader])
        assert orders[0] == orders[1]


@pytest.mark.parametrize("twister", [True, False])
def test_loading_leaves_the_loops_random_numbers_as_they_would_be(counts, twister):
    class Quiet(Samples):
        def make(self, index):
            return torch.zeros(())

    if not twister and not hasattr(np.random, "set_bit_generator"):
        pytest.skip("this NumPy has only one global generator")
    counts(*CHANGING)
    try:
        if not twister:
            np.random.set_bit_generator(np.random.PCG64())
        # Each step draws one normal deviate, so every other batch is loaded with half of a pair left.
        seen, expected = train(tuned(Samples(), 0))[0], train(DataLoader(Quiet(), 4))[0]
    finally:
        if not twister:
            np.random.set_bit_generator(np.random.MT19937())
    assert [step[2] for step in seen] == [step[2] for step in expected]


@pytest.mark.parametrize(
    "make_sampler",
    [lambda: WeightedRandomSampler(torch.ones(160), 160), lambda: SubsetRandomSampler(range(160))],
)
def test_pytorchs_other_samplers(counts, capsys, make_sampler):
    seen = same_for_every_count(counts, capsys, lambda own: tuned(Samples(), own, sampler=make_sampler()))
    stock, _ = train(DataLoader(Samples(), 4, sampler=make_sampler(), num_workers=1))
    assert [step[::2] for step in seen] == [step[::2] for step in stock]


def test_a_change_to_plain_tensors_shows_at_once_with_or_without_workers(counts, capsys):
    counts(2)
    values, moved = torch.zeros(100_000), 0
    for batch in tuned(TensorDataset(values), 0, 1):
        assert batch[0].item() == moved
        if len(workers_now()) == 2 or not moved:
            values += 1
            moved += 1
        if moved == 3:
            break
    assert moved == 3 and capsys.readouterr().err == ""


class OwnGenerators(Samples):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(1)
        self.transforms = [{"rng": np.random.RandomState(1)}, random.Random(1).random]
        self.noise = lambda: torch.rand((), generator=generator).item()

    def make(self, index):
        return torch.tensor(
            [self.transforms[0]["rng"].rand(), self.transforms[1](), self.noise(), NOISE.random()]
        )


def test_a_datasets_own_generators_are_seeded_too(counts, capsys):
    seen = same_for_every_count(counts, capsys, lambda own: tuned(OwnGenerators(), own))
    for generator in range(4):
        assert len({batch[1][0][generator] for batch in seen}) == len(seen)


def seed_by_worker(number):
    np.random.seed(number)
    info = get_worker_info()
    assert info.id == number < info.num_workers
    info.dataset.rng = np.random.default_rng(number)


class PerWorker(Samples):
    def make(self, index):
        return torch.tensor([self.rng.random(), np.random.rand(), get_worker_info().seed % 1000])


def test_worker_init_fn_runs_and_its_seeds_do_not_show(counts, capsys):
    same_for_every_count(
        counts, capsys, lambda own: tuned(PerWorker(), own, worker_init_fn=seed_by_worker), (1, 3)
    )


@pytest.mark.parametrize("persistent", [False, True])
def test_an_early_break_changes_nothing_later(counts, capsys, persistent):
    def make_loader(own):
        generator = torch.Generator().manual_seed(3)
        return tuned(
            Samples(), own, shuffle=True, generator=generator, persistent_workers=persistent and own > 0
        )

    same_for_every_count(counts, capsys, make_loader, epochs=3, stop_after=35)


class DrawsAsItGoes:
    def __len__(self):
        raise RuntimeError("PyTorch would not ask")

    def __iter__(self):
        batch = []
        for _ in range(40):
            batch[:] = random.randrange(160), np.random.randint(160), torch.randint(160, ()).item()
            yield batch


def test_a_sampler_that_draws_as_it_goes(counts, capsys):
    seen = same_for_every_count(
        counts, capsys, lambda own: tuned(Samples(), own, 1, batch_sampler=DrawsAsItGoes())
    )
    # A loop that draws nothing itself must not get the last epoch's batches again.
    loader = tuned(Samples(), 0, 1, batch_sampler=DrawsAsItGoes())
    first, second = ([tuple(batch[0].tolist()[:2]) for batch in loader] for _ in range(2))
    assert len(seen) == 80 and len(set(first) & set(second)) < 4


@pytest.mark.parametrize("own", [0, 2])
def test_ranks_share_out_every_sample_once(counts, own):
    counts(*CHANGING)
    epochs, first_draws = [[], []], set()
    for rank in range(2):
        seed_everything()
        sampler = DistributedSampler(dataset := Samples(), num_replicas=2, rank=rank)
        loader = tuned(dataset, own, sampler=sampler, persistent_workers=own > 0)
        for epoch, indices in enumerate(epochs):
            sampler.set_epoch(epoch)
            batches = list(loader)
            assert [index for batch in batches for index in batch[0].tolist()] == list(sampler)
            indices += list(sampler)
            first_draws.add(batches[0][1][0, 0].item())
    assert [sorted(indices) for indices in epochs] == [list(range(160))] * 2
    assert len(first_draws) == 4


class Archive(Samples):
    def __init__(self, path):
        super().__init__()
        self.archive = zipfile.ZipFile(path)

    def make(self, index):
        return int(self.archive.read(str(index))[-3:])


def test_workers_do_not_share_a_files_position(counts, capsys, tmp_path):
    with zipfile.ZipFile(tmp_path / "samples.zip", "w") as archive:
        for index in range(160):
            archive.writestr(str(index), f"{index:020000}")
    seen = same_for_every_count(counts, capsys, lambda own: tuned(Archive(tmp_path / "samples.zip"), own))
    assert all(batch[0] == batch[1] for batch in seen)


class Sums(Samples):
    def make(self, index):
        return torch.rand(200_000).sum()


def test_the_loops_threads_do_not_change_a_sum(counts, capsys):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        same_for_every_count(counts, capsys, lambda own: tuned(Sums(), own), (0,), epochs=1)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


class Scaled(Samples):
    scale = 1

    def make(self, index):
        return self.scale


def test_without_workers_a_change_to_the_dataset_shows_at_once(counts, capsys):
    counts(2)
    dataset = Scaled(400)
    seen, workers = train(
        tuned(dataset, 0), 1, each_step=lambda step: step == 49 and setattr(dataset, "scale", 2)
    )
    assert [batch[1][0] for batch in seen] == [1] * 50 + [2] * 50
    assert workers[49] and workers[-1]
    assert capsys.readouterr().err == ""


def test_so_does_a_change_to_a_module_of_the_programs(counts, capsys, monkeypatch, tmp_path):
    (tmp_path / "settings.py").write_text("import random\nscale = 1\nnoise = random.Random()")
    (tmp_path / "configured.py").write_text(
        "import settings\ndef make(index): return settings.scale + settings.noise.random() / 2"
    )
    monkeypatch.syspath_prepend(tmp_path)
    dataset = Samples(400)
    dataset.make = importlib.import_module("configured").make
    settings = sys.modules["settings"]
    counts(2)
    seen, workers = train(
        tuned(dataset, 0), 1, each_step=lambda step: step == 49 and setattr(settings, "scale", 2)
    )
    assert [int(batch[1][0]) for batch in seen] == [1] * 50 + [2] * 50
    assert workers[49] and workers[-1]
    assert capsys.readouterr().err == ""


def test_so_does_a_new_default_type_but_not_a_new_collate_fn(counts):
    counts(2)
    loader, types = tuned(Samples(400), 0, collate_fn=lambda samples: default_collate(samples)[1]), []
    try:
        for step, values in enumerate(loader):
            types.append(values.dtype)
            if step == 49:
                torch.set_default_dtype(torch.float64)
                loader.collate_fn = None
    finally:
        torch.set_default_dtype(torch.float32)
    assert types == [torch.float32] * 50 + [torch.float64] * 50


def test_with_workers_a_change_to_the_dataset_shows_in_the_next_epoch(counts):
    counts(*CHANGING)
    dataset = Scaled()
    seen, _ = train(tuned(dataset, 1), each_step=lambda step: setattr(dataset, "scale", 2))
    assert [batch[1][0] for batch in seen] == [1] * 40 + [2] * 40


def test_two_loaders_and_two_passes_at_once(counts):
    def interleaved():
        seed_everything()
        first, second = tuned(Samples(), 0, shuffle=True), tuned(Samples(), 2, shuffle=True)
        return [[batch[1].tolist() for batch in step] for step in zip(first, second, first, second)]

    counts(0)
    expected = interleaved()
    counts(*CHANGING)
    assert interleaved() == expected


def test_spawned_workers(counts, monkeypatch, capsys):
    counts(1)
    expected, _ = train(tuned(Samples(16), 1), 1)
    counts(2)
    assert train(tuned(Samples(16), 1, multiprocessing_context="spawn"), 1)[0] == expected
    assert capsys.readouterr().err == ""


def test_single_samples_and_batched_fetches(counts):
    class Batched(Samples):
        def __getitems__(self, indices):
            return [(index, -index) for index in indices]

    counts(*CHANGING)
    for own in (0, 1):
        assert [sample[0] for sample in tuned(Samples(), own, None)] == list(range(160))
        loader = tuned(Batched(), own)
        assert len(iter(loader)) == 40
        assert torch.cat([batch[1] for batch in loader]).tolist() == [-index for index in range(160)]
