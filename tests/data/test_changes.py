"""Datasets that the loop changes, and datasets that hold their own generators."""

import dataclasses
import functools
import multiprocessing
import os
import random

import numpy
import pytest
import torch

from determined_lite.data import ResumableLoader, ResumableStream
from tests.data.test_loader import take

LEVEL = 0
level = 0  # Its name is also an attribute's, and no dataset reads it.


@dataclasses.dataclass(slots=True)
class Transform:
    level: int = 0


class Levels:
    """Each sample is the sum of settings that are kept in different places."""

    shared = 0

    def __init__(self):
        self.level, self.transforms, self.config = 0, [Transform()], {"level": 0}
        self.tensor, self.array, self.table = torch.zeros(()), numpy.zeros(1), numpy.zeros(1000)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        plain = self.level + self.shared + LEVEL + self.transforms[0].level + self.config["level"]
        return plain + int(self.tensor + self.array[0] + self.table[0])


def add_level(samples, config):
    return samples[0] + config["collate"]


def test_workers_see_each_change_at_the_next_batch(monkeypatch):
    dataset, config = Levels(), {"collate": 0}
    changes = [
        lambda: setattr(dataset, "level", 1),
        lambda: setattr(dataset.transforms[0], "level", 1),
        lambda: dataset.config.update(level=1),
        lambda: dataset.tensor.fill_(1),
        lambda: dataset.array.fill(1),
        lambda: monkeypatch.setattr(Levels, "shared", 1),
        lambda: monkeypatch.setitem(globals(), "LEVEL", 1),
        lambda: config.update(collate=1),
    ]
    loader = ResumableLoader(
        torch.utils.data.Subset(dataset, range(6)),
        collate_fn=functools.partial(add_level, config=config),
        num_workers=1,
        persistent_workers=True,
    )
    seen = take(loader, 1)
    for change in changes:
        change()
        seen += take(loader, 2)
    loader.close()
    assert seen == [0] + [count for count in range(1, 9) for _ in range(2)]


def test_workers_see_any_change_between_epochs():
    dataset, seen = Levels(), []
    loader = ResumableLoader(dataset, 3, num_workers=1)
    for _ in range(6):
        dataset.table[0] = loader.epoch
        seen.append(int(next(loader)[0]))
    loader.close()
    assert seen == [0, 0, 1, 1, 2, 2]


class Trainer:
    step = 0

    def collate(self, samples):
        return os.getpid()


@pytest.mark.parametrize(("persistent", "workers"), [(False, 2), (True, 1)])
def test_workers_stay_while_nothing_that_they_use_changes(monkeypatch, persistent, workers):
    dataset, trainer, seen = Levels(), Trainer(), set()
    loader = ResumableLoader(
        dataset, collate_fn=trainer.collate, num_workers=1, persistent_workers=persistent
    )
    for trainer.step in range(12):
        monkeypatch.setitem(globals(), "level", trainer.step)
        dataset.level = float("1000")  # an equal value in a new object
        seen.add(next(loader))
    loader.close()
    assert len(seen) == workers


def test_a_count_that_workers_keep_in_shared_memory_is_no_change():
    count = multiprocessing.Value("i")

    def collate(samples):
        count.value += 1
        return os.getpid()

    loader = ResumableLoader(range(20), collate_fn=collate, num_workers=1)
    assert len(set(take(loader, 20))) == 1 and count.value == 20
    loader.close()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_stream_sees_a_change_at_the_next_batch(num_workers):
    config, seen = {"length": 0}, []
    options = {"collate_fn": lambda samples: config["length"], "num_workers": num_workers}
    batches = ResumableStream([30, 31, 32, 33], range, **options)
    for step in range(9):
        config["length"] = step // 3
        seen.append(next(batches))
    batches.close()
    assert seen == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_change_before_every_batch_is_named(caplog):
    dataset = Levels()
    loader = ResumableLoader(dataset, num_workers=1)
    for dataset.level in range(7):
        assert next(loader) == dataset.level
    loader.close()
    assert caplog.text.count("Levels.level changes before every batch") == 1


def test_a_dataset_that_has_grown_is_refused_at_the_next_epoch():
    dataset = list(range(100))
    loader = ResumableLoader(dataset, 100)
    next(loader)
    dataset.append(100)
    with pytest.raises(RuntimeError, match=r"had 100 samples .* now has 101"):
        next(loader)


class Augmented:
    def __init__(self):
        self.python, self.torch = random.Random(), None
        self.transforms = [{"new": numpy.random.default_rng(), "old": numpy.random.RandomState()}]

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.torch = self.torch or torch.Generator()
        arrays = [generator.random() for generator in self.transforms[0].values()]
        return self.python.random(), torch.rand((), generator=self.torch).item(), *arrays


def test_the_datasets_own_generators_resume_exactly():
    def loader(**options):
        return ResumableLoader(Augmented(), collate_fn=list, **options)

    whole, stopped, resumed = take(loader(), 8), loader(), loader(num_workers=2)
    before = stopped.dataset.python.getstate()
    take(stopped, 3)
    assert stopped.dataset.python.getstate() == before
    resumed.load_state_dict(stopped.state_dict())
    assert take(resumed, 5) == whole[3:]
    resumed.close()
    assert len({number for (sample,) in whole for number in sample}) == 8 * 4
