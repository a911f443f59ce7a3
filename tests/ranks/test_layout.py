import sys
import types

import pytest

from determined_lite._internal.ranks.handshake import Settings
from determined_lite._internal.ranks.rendezvous import choose_rendezvous
from determined_lite._internal.ranks.waits import name_ranks
from determined_lite._internal.schedulers.rank_layout import (
    TORCHRUN_NAMES,
    Layout,
    detect_layout,
    tensorflow_layout,
)
from determined_lite.core._distributed import DistributedContext
from determined_lite.errors import MissingExtra

BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = {
    **BATCH,
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
}
TORCHRUN = dict(zip(TORCHRUN_NAMES, "582412", strict=True))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, Layout()),
        (BATCH, Layout()),
        ({**BATCH, "WORLD_SIZE": "4"}, Layout()),
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, Layout()),
        ({**STEP, "SLURM_PTY_PORT": "4000"}, Layout()),
        ({**STEP, "RANK": "0", "WORLD_SIZE": "1"}, Layout()),
        (STEP, Layout(3, 5, 1, 2, 1, 3)),
        ({**STEP, "RANK": "3", "WORLD_SIZE": "5"}, Layout(3, 5, 1, 2, 1, 3)),
        ({**STEP, **TORCHRUN}, Layout(5, 8, 2, 4, 1, 2)),
        (
            {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"},
            Layout(5, 8, 1, 4, 1, 2),
        ),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, Layout(1, 2, 1, 2, 0, 1)),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "chief.invalid"}, Layout(1, 2, 0, 1, 1, 2)),
    ],
)
def test_the_launcher_is_recognised(environment, expected):
    assert detect_layout(environment) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({**TORCHRUN, "RANK": "8"}, "rank must be at least 0 and below size"),
        ({**TORCHRUN, "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}, "8 ranks cannot be spread over 1 machine"),
        ({**TORCHRUN, "WORLD_SIZE": "many"}, "WORLD_SIZE must be a whole number"),
        ({**STEP, "RANK": "0", "WORLD_SIZE": "5"}, "RANK is 0, but this is srun's task 3"),
        ({**STEP, "WORLD_SIZE": "8"}, "WORLD_SIZE is 8, but srun started 5"),
        ({**STEP, "SLURM_STEP_TASKS_PER_NODE": "2"}, "does not fit 5 tasks"),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "1"}, "RANK is not"),
    ],
)
def test_contradictions_fail_at_once(environment, message):
    with pytest.raises(ValueError, match=message):
        detect_layout(environment)


def test_a_constructor_names_the_variables_that_it_lacks(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match=r"^WORLD_SIZE, LOCAL_RANK, LOCAL_SIZE, CROSS_RANK, CROSS_SIZE must"):
        DistributedContext.from_deepspeed()


def test_tf_config_puts_the_chief_first():
    cluster = {"worker": ["b:1", "c:1"], "chief": ["a:1"], "ps": ["d:1"]}
    found = tensorflow_layout({"cluster": cluster, "task": {"type": "worker", "index": 1}})
    assert found == (Layout(2, 3, 0, 1, 2, 3), "a")
    with pytest.raises(ValueError, match="TF_CONFIG must list this task"):
        tensorflow_layout({"cluster": cluster, "task": {"type": "ps", "index": 0}})


def test_from_tf_config_returns_a_strategy_too(monkeypatch):
    distribute = types.SimpleNamespace(MultiWorkerMirroredStrategy=lambda: "several workers")
    monkeypatch.setitem(sys.modules, "tensorflow", types.SimpleNamespace(distribute=distribute))
    monkeypatch.setenv(
        "TF_CONFIG", '{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 0}}'
    )
    ranks, strategy = DistributedContext.from_tf_config()
    assert (ranks.size, strategy) == (1, "several workers")


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_timeout_is_named(value):
    with pytest.raises(ValueError, match="DET_LITE_JOIN_TIMEOUT must be a positive number"):
        Settings.read({"DET_LITE_JOIN_TIMEOUT": value})


def test_long_lists_of_ranks_are_shortened():
    assert name_ranks([9, 0, 1, 2, 3, 5, 6]) == "ranks 0-3, 5, 6, 9"


def test_only_torchruns_store_needs_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed", None)
    environment = {"TORCHELASTIC_USE_AGENT_STORE": "True", "RANK": "0", "WORLD_SIZE": "2"}
    with pytest.raises(MissingExtra, match=r"torchrun needs .* determined-lite\[torch\]"):
        choose_rendezvous(environment, Layout(0, 2, 0, 2, 0, 1), None, 12376)
