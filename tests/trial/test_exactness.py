"""An unbroken trial equals one on Determined, and a stopped trial equals an unbroken one."""

import multiprocessing
import os
from unittest import mock

import pytest
import torch

import determined_lite
from determined_lite import errors, pytorch
from determined_lite.pytorch import _order
from tests.support.ranks import free_port, run_ranks
from tests.trial import model_def
from tests.trial.support import assert_stops_change_nothing, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

FEATURES = {
    "aggregation": {"aggregation": 3, "step_zero": True},
    "a sampler that draws as it goes": {"data": "restless", "whole": True, "policy": "none"},
    "manual amp": {"amp": "manual", "aggregation": 2, "data": "generator"},
    "automatic amp": {"amp": "automatic", "aggregation": 2, "data": "torch", "schedules": [("EPOCH", 2)]},
    "an iterable dataset": {"data": "iterable", "aggregation": 7},
    "workers": {"workers": 2, "persistent": True},
}
STOPPED_AT_EVERY_BATCH = ("aggregation", "a sampler that draws as it goes")


@pytest.mark.slow
@pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)
def test_weights_calls_and_reports_are_determineds(features, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Determined copies the working folder into each checkpoint.
    ours, theirs = train("determined_lite", features), train("determined", features)
    assert ours.events == theirs.events
    assert ours.reports == theirs.reports
    assert ours.weights == theirs.weights


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_stops_change_nothing(name, tmp_path):
    # The shorter list has a stop inside an aggregation, at an epoch's end, at a report, and at the end.
    features, stops = FEATURES[name], range(1, 14) if name in STOPPED_AT_EVERY_BATCH else (1, 5, 6, 8, 13)
    unbroken = train("determined_lite", features, init={"checkpoint_storage": tmp_path, "run": "unbroken"})
    assert_stops_change_nothing(features, tmp_path, unbroken, stops)
    runs = [determined_lite.open_run(name, tmp_path) for name in ("unbroken", "stopped")]
    for group in ("training", "validation"):
        assert runs[0].metrics(group) == runs[1].metrics(group) != []


@pytest.mark.slow
def test_a_sampler_that_fills_its_journal_still_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(_order, "MOST_ENTRIES", 2)
    features = {"data": "restless"}
    assert_stops_change_nothing(features, tmp_path, train("determined_lite", features), stops=(3, 9))


def compare_on_a_rank(rank, folder, ports):
    import determined
    from determined import ipc

    os.chdir(folder / "empty")
    multiprocessing.set_start_method("fork", force=True)  # as under torchrun
    os.environ["USE_TORCH_DISTRIBUTED"] = "True"
    server = ipc.ZMQBroadcastServer

    def on_loopback(num_connections, pub_url, pull_url):
        return server(num_connections, *(url.replace("*", "127.0.0.1") for url in (pub_url, pull_url)))

    def on_determined(features, pub_port, pull_port):
        place = {
            "rank": rank,
            "size": 2,
            "local_rank": rank,
            "local_size": 2,
            "cross_rank": 0,
            "cross_size": 1,
        }
        with mock.patch.object(ipc, "ZMQBroadcastServer", on_loopback):
            ranks = determined.core.DistributedContext(
                **place, chief_ip="127.0.0.1", pub_port=pub_port, pull_port=pull_port
            )
        return train("determined", features, init={"distributed": ranks})

    cases = [
        {"aggregation": 3, "seed_by_rank": True, "global_batch_size": 8},
        {"amp": "automatic", "workers": 2, "data": "restless", "aggregation": 2, "global_batch_size": 8},
    ]
    for number, (features, stops) in enumerate(zip(cases, (range(1, 14), (3, 8)), strict=True)):
        ours = train("determined_lite", features)
        theirs = on_determined(features, *ports[number])
        assert ours[:3] == theirs[:3], features
        assert_stops_change_nothing(features, folder / str(number), ours, stops)
    # Determined hangs here, because the chief alone runs a model that has buffers.
    init = {"checkpoint_storage": folder / "whole", "run": "two"}
    return train("determined_lite", {"whole": True}, init=init, signal_at=7).events


@pytest.mark.slow
def test_two_ranks_equal_determined_and_resume_exactly(tmp_path):
    (tmp_path / "empty").mkdir()
    ports = [(free_port(), free_port()) for _ in range(2)]
    env = {"GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0"}
    events = run_ranks(compare_on_a_rank, 2, tmp_path, ports, timeout=240, env=env)
    first, second = ([event for event in each if event[0] == "validation_end"] for each in events)
    assert first == second != []

    init = {"checkpoint_storage": tmp_path / "whole", "run": "two"}
    with pytest.raises(errors.StateMismatch, match="number of ranks has changed from 2 to 1"):
        train("determined_lite", {"whole": True}, init=init)
    alone = train("determined_lite", {"whole": True}, init=init, adapt=accept_other_data)
    assert [event[2] for event in alone.events if event[0] == "train"] == list(range(7, 13))


def accept_other_data(trial):
    trial.context.experimental.disable_dataset_reproducibility_checks()


def test_a_sampler_that_gives_other_indices_is_refused(tmp_path):
    def reverse(trial):
        trial.sampler.order.reverse()

    features, init = {"data": "restless"}, {"checkpoint_storage": tmp_path, "run": "changed"}
    train("determined_lite", features, init=init, signal_at=3)
    with pytest.raises(errors.StateMismatch, match=r"other indices.*disable_dataset_reproducibility_checks"):
        train("determined_lite", features, init=init, adapt=reverse)


@pytest.mark.slow
def test_another_number_of_workers_trains_the_same_samples(tmp_path, caplog):
    def attempt(workers, seen, **arguments):
        def adapt(trial):
            step = trial.train_batch
            trial.train_batch = lambda batch, **rest: seen.extend(batch["y"].tolist()) or step(batch, **rest)
            trial.build_training_data_loader = lambda: pytorch.DataLoader(
                model_def.Noisy(18), 4, shuffle=True, num_workers=workers
            )

        train("determined_lite", {}, adapt=adapt, max_length=pytorch.Epoch(2), **arguments)

    seen, init = [], {"checkpoint_storage": tmp_path, "run": "workers"}
    attempt(1, seen, init=init, signal_at=4)
    attempt(0, seen, init=init)
    every = sorted(model_def.Noisy(18).inputs.sum(1, keepdim=True).tolist())
    assert sorted(seen[:18]) == sorted(seen[18:]) == every
    assert "0 workers in place of 1" in caplog.text


def test_an_unseeded_script_builds_the_same_data_at_each_start(tmp_path, monkeypatch):
    def first_draw():
        monkeypatch.setattr("determined_lite.pytorch._init._SEED_AT_IMPORT", torch.seed() | 2**40)
        torch.manual_seed(torch.initial_seed() | 2**40)
        with pytorch.init(checkpoint_storage=tmp_path, run="unseeded"):
            return torch.rand(())

    assert first_draw() == first_draw()
