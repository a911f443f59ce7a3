import json
import sys
import textwrap

from determined_lite._internal.record.holder import Holder
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.loading import load_experiment
from determined_lite._internal.storage.locate import open_store
from tests.support.processes import Job, write_script

X_RANGE = {"x": {"type": "double", "minval": 0, "maxval": 1}}


def worker(name):
    """A worker as the log describes it."""
    return {"id": name, "holder": Holder.current()._asdict(), "lease": 30}


def write_experiment(folder, searcher, **keys):
    """The file is written as JSON, which is valid YAML."""
    config = {
        "name": "exp",
        "entrypoint": [sys.executable, "train.py"],
        "hyperparameters": X_RANGE,
        "reproducibility": {"experiment_seed": 7},
        "searcher": {"metric": "loss", **searcher},
        **keys,
    }
    path = folder / "experiment.yaml"
    path.write_text(json.dumps(config, indent=1))
    return path


def load_text(folder, text, *overrides):
    path = folder / "experiment.yaml"
    path.write_text(textwrap.dedent(text))
    return load_experiment(path, overrides)


def begin(folder, searcher, **keys):
    return Experiment(
        load_experiment(write_experiment(folder, searcher, **keys)), open_store(folder / "store")
    )


def set_up(folder, script, searcher, **keys):
    write_script(folder / "train.py", script)
    return write_experiment(folder, searcher, **keys)


def start(folder, *arguments, storage="store", env=None):
    command = ["-m", "determined_lite", "run", "experiment.yaml", "--storage", storage, *arguments]
    return Job(folder, *command, env=env)


def run(folder, *arguments, expect=0, **options):
    with start(folder, *arguments, **options) as job:
        assert job.wait() == expect, job.output
        return job.output
