"""Uses the package as installed with no extras. .ci/check-package.sh runs it."""

import importlib
import importlib.util
import json
import os
import pathlib
import pkgutil
import subprocess
import sys
import tempfile

import determined_lite
from determined_lite import core, data, errors, open_run

NEED_AN_EXTRA = ("integrations", "pytest_plugin", "_fetch", "__main__", "_internal.ui.")

TRIAL = """
from determined_lite import core

with core.init() as ctx:
    ctx.train.report_validation_metrics(1, {"loss": ctx.hparams["x"]})
"""

EXPERIMENT = {
    "name": "grid",
    "entrypoint": [sys.executable, "trial.py"],
    "hyperparameters": {"x": {"type": "categorical", "vals": [1, 2]}},
    "searcher": {"name": "grid", "metric": "loss"},
}


def det_lite(*arguments):
    return subprocess.check_output([sys.executable, "-m", "determined_lite", *arguments], text=True)


def main():
    assert importlib.util.find_spec("torch") is None
    assert pathlib.Path(determined_lite.__file__).with_name("py.typed").exists()
    for module in pkgutil.walk_packages(determined_lite.__path__, "determined_lite."):
        try:
            if not any(part in module.name for part in NEED_AN_EXTRA):
                importlib.import_module(module.name)
        except ImportError as error:
            assert isinstance(error, errors.MissingExtra) or "._" in module.name, module.name

    for step in (1, 2):
        with core.init(run="job", keep=core.Keep(latest=1)) as ctx:
            state = {"counts": [0]}
            assert ctx.checkpoint.resume(state) == step - 1 == state["counts"][0]
            ctx.train.report_training_metrics(step, {"loss": 1 / step})
            ctx.checkpoint.save({"counts": [step]}, step)
            assert not ctx.preempt.should_preempt()
    assert [row["loss"] for row in open_run("job").metrics()] == [1, 0.5]

    pathlib.Path("trial.py").write_text(TRIAL)
    pathlib.Path("experiment.yaml").write_text(json.dumps(EXPERIMENT))
    det_lite("run", "experiment.yaml")
    assert [run["state"] for run in json.loads(det_lite("runs", "--json"))] == ["completed"] * 3
    assert "job" in det_lite("show", "job")

    try:
        data.ResumableLoader([1])
    except errors.MissingExtra as error:
        assert "[torch]" in str(error)
    else:
        raise AssertionError("a loader without torch")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["DET_LITE_STORAGE"] = os.path.join(folder, "storage")
        main()
