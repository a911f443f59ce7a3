import itertools
import multiprocessing
import random
import sys
import tracemalloc

import numpy
import pytest
import torch
from hypothesis import given, settings, strategies as st

from determined_lite import errors
from determined_lite.data import ResumableLoader
from determined_lite.data._order import Order, Position


class Noisy:
    """Each sample is its index and one draw from each global generator."""

    def __init__(self, length=10):
        self.length = length
        self.loaded = []
        self.tag = None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return index, random.random(), numpy.random.rand(), torch.rand(()).item()


def take(loader, count):
    return list(itertools.islice(loader, count))


def noisy_loader(batch_size=3, **options):
    return ResumableLoader(Noisy(), batch_size, collate_fn=list, **options)


def draws():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


def seed_everything():
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans())
@pytest.mark.slow
def test_ranks_share_each_epoch_in_equal_steps(length, batch_size, world_size, shuffle, drop_last):
    step = batch_size * world_size
    drop_last = drop_last and length >= step
    options = {"shuffle": shuffle, "drop_last": drop_last, "world_size": world_size, "collate_fn": list}
    loaders = [ResumableLoader(range(length), batch_size, rank=rank, **options) for rank in range(world_size)]
    for epoch in range(2):
        assert {loader.epoch for loader in loaders} == {epoch}
        of_ranks = [take(loader, loader.batches_per_epoch) for loader in loaders]
        assert len({tuple(map(len, batches)) for batches in of_ranks}) == 1
        seen = [index for batches in of_ranks for batch in batches for index in batch]
        if drop_last:
            assert len(seen) == len(set(seen)) == length // step * step
        else:
            assert set(seen) == set(range(length)) and len(seen) < length + world_size


def test_the_order_is_fixed_by_seed_and_epoch():
    first, second = take(ResumableLoader(range(20), 20, collate_fn=list), 2)
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    assert next(ResumableLoader(range(20), 20, collate_fn=list)) == first
    assert next(ResumableLoader(range(20), 20, seed=1, collate_fn=list)) not in (first, second)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 300), st.integers(0, 9))
def test_a_computed_order_has_each_sample_once(length, seed):
    order = Order(length, length, seed, True, False, rank=0, world_size=1, computed=True)
    (first,), (second,) = (order.rest_of_epoch(Position(epoch, 0)) for epoch in range(2))
    assert sorted(first.indices) == sorted(second.indices) == list(range(length))
    assert first.indices != second.indices or length < 8


def test_a_huge_dataset_is_shuffled_evenly_and_resumed_in_constant_memory():
    stopped, resumed = (ResumableLoader(range(10**12), 400, collate_fn=list) for _ in range(2))
    indices = next(stopped)
    assert all(70 < count < 130 for count in numpy.bincount([index * 4 // 10**12 for index in indices]))
    assert indices[:2] == [406049437243, 223475454898]  # Saved positions rely on this order.
    tracemalloc.start()
    try:
        resumed.load_state_dict(stopped.state_dict())
        assert next(resumed) == next(stopped)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_position_that_the_first_release_saved_keeps_its_order():
    length = 2**22 + 1
    state = {"dataset_length": length, "seed": 0, "shuffle": True, "epoch": 1, "samples": 6}
    loader = ResumableLoader(range(length), 3, collate_fn=list)
    loader.load_state_dict({**state, "batches_consumed": 9})
    assert next(loader) == [3825204, 313021, 211678]
    assert loader.state_dict() == {**state, "samples": 9, "batches_consumed": 10}


def test_a_samples_randomness_depends_only_on_seed_epoch_and_index():
    def epochs(**options):
        loader = noisy_loader(**options)
        found = [sorted(itertools.chain(*take(loader, loader.batches_per_epoch))) for _ in range(2)]
        loader.close()
        return found

    expected = epochs()
    assert epochs(batch_size=4, shuffle=False) == expected == epochs(num_workers=2)
    numbers = [number for epoch in expected + epochs(seed=1) for sample in epoch for number in sample[1:]]
    assert len(set(numbers)) == len(numbers)


def test_a_random_collate_fn_resumes_exactly():
    def loader():
        return ResumableLoader(range(6), 2, collate_fn=lambda samples: (samples, draws()))

    whole, stopped, resumed = take(loader(), 7), loader(), loader()
    take(stopped, 4)
    resumed.load_state_dict(stopped.state_dict())
    assert take(resumed, 3) == whole[4:]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_global_generators_never_advance(num_workers):
    seed_everything()
    expected = draws()
    seed_everything()
    loader = noisy_loader(num_workers=num_workers)
    take(loader, 9)
    loader.close()
    assert draws() == expected


def test_resuming_loads_no_skipped_sample():
    whole, stopped = take(noisy_loader(), 12), noisy_loader()
    for stop in range(10):
        resumed = noisy_loader()
        resumed.load_state_dict(stopped.state_dict())
        assert resumed.batches_consumed == stop
        assert take(resumed, 2) == whole[stop : stop + 2]
        assert resumed.dataset.loaded == [sample[0] for batch in whole[stop : stop + 2] for sample in batch]
        next(stopped)


def test_prefetched_batches_do_not_count_and_a_running_loader_rewinds():
    before = set(multiprocessing.active_children())
    loader = noisy_loader(num_workers=2, prefetch_factor=4)
    next(loader)
    state, expected = loader.state_dict(), take(loader, 5)
    loader.load_state_dict(state)
    assert take(loader, 5) == expected
    loader.close()
    assert set(multiprocessing.active_children()) <= before


def test_another_world_size_continues_the_epoch():
    def loaders(size):
        return [ResumableLoader(range(20), 2, rank=r, world_size=size, collate_fn=list) for r in range(size)]

    before, after = loaders(2), loaders(3)
    seen = [index for loader in before for batch in take(loader, 2) for index in batch]
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    seen += [index for loader in after for batch in take(loader, 2) for index in batch]
    assert sorted(seen) == list(range(20))


def test_the_launcher_gives_the_rank(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert next(ResumableLoader(range(8), 4, shuffle=False)).tolist() == [1, 3, 5, 7]


def test_a_loader_built_before_the_ranks_were_known_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with monkeypatch.context() as launcher:
        for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
            launcher.setenv(name, value)
        loader = ResumableLoader(range(8))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match="after init_process_group"):
            next(loader)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("failure", [OSError, StopIteration])
def test_a_batch_that_failed_is_offered_again(failure):
    failures = [failure()]

    def collate(samples):
        if samples == [2, 3] and failures:
            raise failures.pop()
        return samples

    loader = ResumableLoader(range(6), 2, shuffle=False, collate_fn=collate)
    next(loader)
    with pytest.raises((OSError, RuntimeError)):
        next(loader)
    assert (loader.batches_consumed, next(loader)) == (1, [2, 3])


class Tagged(Noisy):
    def __getitem__(self, index):
        return self.tag


def tag_dataset(worker_id):
    torch.utils.data.get_worker_info().dataset.tag = f"worker {worker_id}"


def test_the_users_worker_init_fn_sees_the_users_dataset():
    loader = ResumableLoader(Tagged(), num_workers=2, worker_init_fn=tag_dataset)
    assert take(loader, 2) == [["worker 0"], ["worker 1"]]
    loader.close()


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"dataset": range(9)}, "dataset_length is 9"),
        ({"dataset": range(8), "seed": 1}, "seed is 1"),
        ({"dataset": range(8), "shuffle": False}, "shuffle is False"),
    ],
)
def test_a_position_in_another_order_is_refused(other, named):
    with pytest.raises(errors.StateMismatch, match=named):
        ResumableLoader(**other).load_state_dict(ResumableLoader(range(8)).state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": iter([1])}, "map-style"),
        ({"dataset": torch.utils.data.ChainDataset([])}, "map-style"),
        ({"dataset": []}, r"len\(dataset\) must be at least 1"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"seed": None}, "seed must be an integer"),
        ({"batch_size": 5, "drop_last": True}, "leaves no batch"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ResumableLoader(**{"dataset": range(4), **options})
