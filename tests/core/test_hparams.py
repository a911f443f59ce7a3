"""What counts as a change of hparams, and how one is reported."""

import numpy
import pytest

from determined_lite import core, errors, open_run
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util.secrets import MASK
from tests.support.processes import run_script
from tests.support.training import make_run


class Config:
    layers = 2

    def __init__(self, dropout):
        self.dropout = dropout
        self.itself = self
        self._cache = object()


def large(middle):
    array = numpy.zeros(1_000_001, "uint8")
    array[500_000] = middle
    return array


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (str, "<|user|>", "[INST]"),
        ("abfss://{}@lab.example/train".format, "english", "french"),
        (Config, 0.1, 0.5),
        (large, 1, 2),
    ],
)
def test_a_change_is_noticed_in_values_that_once_hid_it(tmp_path, make, first, second):
    for step in (1, 2):
        make_run(tmp_path, [step], hparams={"user_token": make(first)})
    with pytest.raises(errors.HparamsChanged, match="user_token"):
        make_run(tmp_path, [3], hparams={"user_token": make(second)})


def test_hparams_as_the_first_release_recorded_them_are_no_change(tmp_path):
    recorded = {
        "user_token": MASK,
        "data": [f"abfss://{MASK}@lab.example/train"],
        "gitlab_token": "made-up-in-clear-1",
        "config": f"<{__name__}.Config object>",
        "weights": repr(large(1)),
    }
    make_run(tmp_path, [1])
    RunLog(open_store(tmp_path), "job").update_about(lambda _: {"hparams": recorded})
    hparams = {
        "user_token": "<|user|>",
        "data": ["abfss://english@lab.example/train"],
        "gitlab_token": "made-up-rotated-2",
        "config": Config(0.1),
        "weights": large(1),
    }
    make_run(tmp_path, [2], hparams=hparams)
    now = open_run("job", tmp_path).hparams
    assert (now["user_token"], now["gitlab_token"], now["config"]["layers"]) == ("<|user|>", MASK, 2)


def test_a_long_list_is_shown_briefly(tmp_path):
    files = [f"shard-{number}.tar" for number in range(2000)]
    make_run(tmp_path, [1], hparams={"files": files})
    with pytest.raises(errors.HparamsChanged) as raised:
        make_run(tmp_path, [2], hparams={"files": [*files, "new.tar"]})
    assert "files[2000]: (not set) -> 'new.tar' (2,000 -> 2,001 items)" in str(raised.value)
    assert len(run_script(tmp_path, "-m", "determined_lite", "show", "job", "--storage", tmp_path)) < 3000


def test_hparams_that_contain_themselves_are_refused_with_the_cause(tmp_path):
    direct, through_tuple = {}, {}
    direct["again"], through_tuple["again"] = direct, (through_tuple,)
    for hparams in (direct, through_tuple):
        with pytest.raises(ValueError, match="contain themselves"):
            core.init(checkpoint_storage=tmp_path, hparams=hparams)
