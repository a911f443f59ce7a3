import collections
import io
import itertools
import json
import multiprocessing
import random
import shutil
import tarfile

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings, strategies as st

from determined_lite import core, errors
from determined_lite.data import ResumableLoader, ResumableStream
from tests.data.test_loader import draws, seed_everything, take
from tests.support.ranks import Ranks

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
sizes = st.lists(st.integers(0, 12) | st.integers(60, 140), min_size=1, max_size=7).filter(any)
orders = st.fixed_dictionaries(
    {"seed": st.integers(0, 9), "shuffle_buffer": st.integers(0, 80), "open_shards": st.integers(1, 4)}
)


def numbered(shard):
    number, size = shard
    return ((number, index) for index in range(size))


def noisy(shard):
    return ((*sample, random.random()) for sample in numbered(shard))


def with_draws(samples):
    return [*samples, draws()]


def stream(sizes, batch_size=3, read=numbered, collate_fn=list, **options):
    return ResumableStream(list(enumerate(sizes)), read, batch_size, collate_fn=collate_fn, **options)


def ranks(count, *arguments, **options):
    return [stream(*arguments, rank=rank, world_size=count, **options) for rank in range(count)]


def all_samples(sizes):
    return [sample for shard in enumerate(sizes) for sample in numbered(shard)]


def rest_of_epoch(batches):
    epoch, found = batches.epoch, []
    while batches.epoch == epoch:
        found.append(next(batches))
    return found


def flat(*of_ranks):
    return [sample for batches in of_ranks for batch in batches for sample in batch]


def stored(batches):
    return json.loads(json.dumps(batches.state_dict()))


@settings(seeded, max_examples=25)
@given(sizes, st.integers(1, 6), st.integers(1, 8), orders)
def test_ranks_get_each_sample_once_an_epoch_in_equal_steps(sizes, batch_size, world_size, order):
    streams, expected = ranks(world_size, sizes, batch_size, **order), all_samples(sizes)
    for _ in range(2):
        of_ranks = [rest_of_epoch(each) for each in streams]
        assert {len(batches) for batches in of_ranks} == {-(-len(expected) // (batch_size * world_size))}
        assert all(len(batch) == batch_size for batches in of_ranks for batch in batches[:-2])
        assert all(1 <= len(batch) <= batch_size for batches in of_ranks for batch in batches)
        seen = flat(*of_ranks)
        assert sorted(set(seen)) == expected
        assert len(seen) == max(len(expected), len(of_ranks[0]) * world_size)
        assert all(each.state_dict() == streams[0].state_dict() for each in streams)


@settings(seeded, max_examples=15)
@given(sizes, st.integers(4, 9), st.integers(1, 3), orders, st.sampled_from(["samples", "shards"]))
def test_a_resume_at_any_batch_gives_the_same_batches(sizes, batch_size, world_size, order, split):
    sizes = [*sizes, 1, 2]
    options = {"rank": world_size - 1, "world_size": world_size, "split": split, **order}
    whole, stopped, resumed = (stream(sizes, batch_size, noisy, with_draws, **options) for _ in range(3))
    expected = rest_of_epoch(whole) + take(whole, 8)
    for stop in range(len(expected) - 4):
        resumed.load_state_dict(stored(stopped))
        assert (resumed.batches_consumed, resumed.epoch) == (stop, stopped.epoch)
        assert take(resumed, 5) == expected[stop : stop + 5]
        next(stopped)


@settings(seeded, max_examples=5)
@given(sizes, orders, st.integers(0, 30), st.permutations([1, 2, 3]))
@pytest.mark.slow
def test_the_number_of_workers_changes_no_batch(sizes, order, stop, workers):
    def build(num_workers):
        options = {"rank": 1, "world_size": 2, "num_workers": num_workers, **order}
        return stream([*sizes, 90, 70], 4, noisy, with_draws, **options)

    before = set(multiprocessing.active_children())
    whole, stopped, resumed = build(0), build(workers[0]), build(workers[1])
    expected = rest_of_epoch(whole) + take(whole, 30)
    seen = take(stopped, stop)
    resumed.load_state_dict(stored(stopped))
    assert seen + take(resumed, len(expected) - stop) == expected
    stopped.close(), resumed.close()
    assert set(multiprocessing.active_children()) <= before


@seeded
@given(
    sizes, orders, st.lists(st.tuples(st.integers(1, 4), st.integers(2, 5), st.integers(1, 5)), max_size=4)
)
def test_other_ranks_and_batch_sizes_continue_the_epoch(sizes, order, legs):
    seen, state = [], None
    for world_size, batch_size, steps in [*legs, (1, 3, 1000)]:
        streams = ranks(world_size, sizes, batch_size, **order)
        for each in streams:
            each.load_state_dict(state or stored(each))
            seen += [next(each) for _ in range(steps) if each.epoch == 0]
        state = stored(streams[0])
    samples = flat(seen)
    assert sorted(set(samples)) == all_samples(sizes)
    # Only an epoch's last step can repeat a sample, for ranks that would have none.
    assert len(samples) - len(set(samples)) < max([1] + [world_size for world_size, _, _ in legs])
    repeated = {sample for sample, count in collections.Counter(samples).items() if count > 1}
    assert repeated <= set(flat(seen[-4 * 5 :]))


def test_split_by_shards_reads_each_shard_on_one_rank():
    sizes, opened = [5, 40, 7, 0, 23, 9, 11], []
    streams = ranks(3, sizes, read=lambda shard: opened.append(shard) or numbered(shard), split="shards")
    epochs = [[rest_of_epoch(each) for each in streams] for _ in range(2)]
    assert [sorted(flat(*epoch)) for epoch in epochs] == [all_samples(sizes)] * 2
    assert len(opened) == 2 * len(sizes)
    assert set(flat(epochs[0][0])) != set(flat(epochs[1][0]))


def test_shards_and_samples_are_shuffled_by_seed_and_epoch():
    def two_epochs(**options):
        batches = stream([20] * 10, open_shards=1, **options)
        return flat(rest_of_epoch(batches)), flat(rest_of_epoch(batches))

    first, second = two_epochs(shuffle_buffer=0)
    assert [index for _, index in first[:20]] == list(range(20))
    assert list(dict(first)) not in (list(dict(second)), list(range(10)))
    first, second = two_epochs(shuffle_buffer=20)
    assert [index for _, index in first[:20]] not in ([index for _, index in second[:20]], list(range(20)))
    assert two_epochs(shuffle_buffer=20)[0] == first != two_epochs(shuffle_buffer=20, seed=1)[0]


def test_one_step_mixes_the_open_shards():
    step = [next(each) for each in ranks(4, [100] * 8, shuffle_buffer=16, open_shards=4)]
    assert len({number for number, _ in flat(step)}) == 4


@pytest.mark.parametrize("stop", [3, 130, 480, 1210])
def test_the_state_is_small_and_a_resume_reads_only_the_open_shards(stop):
    sizes, opened = [100] * 50, []
    options = {"shuffle_buffer": 80, "open_shards": 4}
    stopped = stream(sizes, 10, **options)
    resumed = stream(sizes, 10, lambda shard: opened.append(shard[0]) or numbered(shard), **options)
    used = collections.Counter(number for number, _ in flat(take(stopped, stop)[stop // 500 * 500 :]))
    assert len(json.dumps(stopped.state_dict())) < 500
    resumed.load_state_dict(stored(stopped))
    assert next(resumed) == next(stopped)
    assert len(opened) <= 8 and all(used[number] < 100 for number in opened)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_global_generators_never_advance(num_workers):
    seed_everything()
    expected = draws()
    seed_everything()
    batches = stream([30, 20], read=noisy, collate_fn=with_draws, num_workers=num_workers)
    take(batches, 20)
    batches.close()
    assert draws() == expected


def test_a_reader_that_divides_its_shard_among_workers_gives_all_of_it():
    def read(shard):
        worker = torch.utils.data.get_worker_info()
        return itertools.islice(numbered(shard), worker and worker.id, None, worker and worker.num_workers)

    assert sorted(flat(rest_of_epoch(stream([9, 9], read=read, num_workers=2)))) == all_samples([9, 9])


@pytest.mark.parametrize("failure", [OSError, StopIteration])
def test_a_batch_that_failed_is_offered_again(failure):
    failures = [failure()]

    def read(shard):
        for sample in numbered(shard):
            if sample == (1, 150) and failures:
                raise failures.pop()
            yield sample

    batches, seen = stream([200, 200], read=read, shuffle_buffer=8), []
    with pytest.raises((OSError, RuntimeError)):
        seen.extend(batches)
    assert seen + rest_of_epoch(batches) == rest_of_epoch(stream([200, 200], shuffle_buffer=8))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps({"tokens": row}) + "\n" for row in rows))


def read_jsonl(path):
    with open(path) as lines:
        for line in lines:
            yield torch.tensor(json.loads(line)["tokens"])


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.table({"tokens": rows}), path, row_group_size=16)


def read_parquet(path):
    for rows in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=16):
        yield from map(torch.tensor, rows["tokens"].to_pylist())


def write_tar(path, rows):
    with tarfile.open(path, "w") as archive:
        for row in rows:
            member = tarfile.TarInfo(f"{row[0]}.bin")
            member.size = 8 * len(row)
            archive.addfile(member, io.BytesIO(numpy.array(row, "int64").tobytes()))


def read_tar(path):
    with tarfile.open(path, "r|*") as archive:
        for member in archive:
            yield numpy.frombuffer(archive.extractfile(member).read(), "int64").copy()


def write_shards(folder, write=write_jsonl):
    folder.mkdir()
    for name, (first, end) in enumerate(itertools.pairwise([0, 70, 75, 160])):
        write(folder / f"part-{name}", [[number, 1, 2] for number in range(first, end)])
    return list(folder.iterdir())


@pytest.mark.parametrize(
    ("write", "read"), [(write_jsonl, read_jsonl), (write_parquet, read_parquet), (write_tar, read_tar)]
)
def test_a_run_on_files_continues_exactly(tmp_path, write, read):
    shards = write_shards(tmp_path / "shards", write)

    def train(run, until, num_workers):
        batches = ResumableStream(shards, read=read, batch_size=8, shuffle_buffer=30, num_workers=num_workers)
        with core.init(run=run, checkpoint_storage=tmp_path / "runs") as ctx:
            done = ctx.checkpoint.resume({"data": batches})
            seen = [next(batches)[:, 0].tolist() for _ in range(done, until)]
            ctx.checkpoint.save({"data": batches}, until)
        batches.close()
        return seen

    whole = train("whole", 25, 0)
    assert sorted(flat(whole[:20])) == list(range(160))
    assert train("cut", 7, 2) + train("cut", 25, 1) == whole


def divide_among_ranks(rank, storage):
    refusals = []
    with core.init(checkpoint_storage=storage) as ctx:
        for batches in (ResumableLoader(range(8), seed=rank), stream([5, 5 + rank])):
            with pytest.raises(ValueError, match="on rank 1 than on rank 0") as refusal:
                ctx.checkpoint.resume({"data": batches})
            refusals.append(str(refusal.value).split(" on ")[0])
        own = ResumableLoader(range(8 + rank), seed=rank, rank=0, world_size=1)
        state = {"data": stream([5, 30]), "parts": stream([5, 30], split="shards"), "own": own}
        ctx.checkpoint.resume(state)
        return refusals, rest_of_epoch(state["data"])


@pytest.mark.slow
def test_ranks_divide_a_stream_and_must_build_it_alike(tmp_path):
    with Ranks(divide_among_ranks, 2, tmp_path) as job:
        (refusals, first), (_, second) = job.results()
    assert refusals == ["state['data'] has another seed", "state['data'] has another list of shards"]
    assert len(first) == len(second) and sorted(flat(first, second)) == all_samples([5, 30])


def test_shards_may_move_and_be_listed_in_any_order(tmp_path):
    stopped = ResumableStream(write_shards(tmp_path / "here"), read_jsonl, 4)
    take(stopped, 9)
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there")
    resumed = ResumableStream(sorted(map(str, moved.iterdir()), reverse=True), read_jsonl, 4)
    resumed.load_state_dict(stored(stopped))
    assert torch.equal(next(resumed), next(stopped))


def test_a_url_may_be_signed_anew():
    def signed(signature):
        return ResumableStream([f"https://example.test/a?X-Amz-Signature={signature}"], list)

    assert signed("one").state_dict() == signed("two").state_dict()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda path: path.unlink(), "has 2 shards"),
        (lambda path: path.rename(path.with_name("other")), "other names"),
        (lambda path: write_jsonl(path, [[1, 2, 3]]), "other sizes"),
    ],
)
def test_changed_shards_are_refused(tmp_path, change, named):
    shards = write_shards(tmp_path / "shards")
    state = stored(ResumableStream(shards, read_jsonl))
    change(shards[0])
    with pytest.raises(errors.StateMismatch, match=named):
        ResumableStream((tmp_path / "shards").iterdir(), read_jsonl).load_state_dict(state)


@pytest.mark.parametrize("stop", [10, 40, 66])
def test_a_reader_that_now_ends_before_the_position_is_refused(stop):
    stopped = stream([100, 100], shuffle_buffer=40)
    take(stopped, stop)
    resumed = stream([100, 100], read=lambda shard: numbered((shard[0], 10)), shuffle_buffer=40)
    resumed.load_state_dict(stored(stopped))
    with pytest.raises(errors.StateMismatch, match="Restore the shards and the reader"):
        next(resumed)


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"seed": 1}, "seed is 1"),
        ({}, {"shuffle_buffer": 7}, "shuffle_buffer is 7"),
        ({}, {"open_shards": 2}, "open_shards is 2"),
        ({}, {"split": "shards"}, "split is shards"),
        ({"split": "shards"}, {"split": "shards", "rank": 0, "world_size": 2}, "world_size is 2"),
    ],
)
def test_a_position_in_another_order_is_refused(before, after, named):
    with pytest.raises(errors.StateMismatch, match=named):
        stream([5] * 4, **after).load_state_dict(stored(stream([5] * 4, **before)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": "data/*.jsonl"}, "must be a list"),
        ({"shards": []}, "shards is empty"),
        ({"shards": [(0, 0)]}, "gave no sample"),
        ({"read": None}, "read must be a function"),
        ({"split": "rows"}, "split must be"),
        ({"split": "shards", "rank": 0, "world_size": 2}, "a shard for each of the 2 ranks"),
        ({"shuffle_buffer": -1}, "shuffle_buffer must be at least 0"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(ResumableStream(**{"shards": [(0, 4)], "read": numbered, **options}))
