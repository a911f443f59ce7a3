import os
import platform
import subprocess

import pytest

import determined_lite as det
from determined_lite import errors
from determined_lite._internal.record import provenance
from determined_lite._internal.record.provenance import read_provenance
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.support.processes import run_script, wait_until, write_script

SCRIPT = """
    import os, pathlib, time
    from determined_lite import core

    with core.init(run="lm", hparams={"lr": 0.1, "hf_token": "hunter2"}):
        # An exit would not wait for a slow `git status`.
        attempts = pathlib.Path(os.environ["DET_LITE_STORAGE"], ".det-lite/runs/lm/attempts")
        number = 1 if "SLURM_JOB_ID" in os.environ else 2
        while not (attempts / f"{number}/provenance.json").exists():
            time.sleep(0.01)
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    write_script(folder / "train.py", SCRIPT)
    git(folder, "init", "-q", "-b", "trunk")
    git(folder, "add", ".")
    git(folder, "commit", "-q", "-m", "First")
    return folder


def test_each_attempt_records_what_it_ran_on(project, storage, tmp_path):
    (project / "untracked.log").touch()
    run_script(tmp_path, "project/train.py", "--api-key", "hunter2", env={"SLURM_JOB_ID": "77"})
    (project / "train.py").write_text((project / "train.py").read_text() + "# edited\n")
    run_script(project, "train.py")

    first, second, third = (read_provenance(open_store(storage), "lm", number) for number in (1, 2, 3))
    assert first["command"][1:] == ["project/train.py", "--api-key", "********"]
    assert first["hparams"] == {"lr": 0.1, "hf_token": "********"}
    assert (first["python"], first["host"]) == (platform.python_version(), platform.node())
    assert first["packages"]["pytest"] == pytest.__version__
    assert first["job"] == {"SLURM_JOB_ID": "77"}
    commit = git(project, "rev-parse", "HEAD")
    assert first["git"] == {"root": str(project), "commit": commit, "branch": "trunk", "dirty": False}
    assert second["git"]["dirty"] is True
    assert third is None
    assert not any(b"hunter2" in path.read_bytes() for path in storage.rglob("*.json"))


def test_a_slow_git_does_not_hold_the_exit(init, project, storage, tmp_path, monkeypatch):
    slow = tmp_path / "bin/git"
    slow.parent.mkdir()
    slow.write_text('#!/bin/sh\ncase "$*" in *status*) exec sleep 600;; *) echo abc123;; esac\n')
    slow.chmod(0o755)
    monkeypatch.setenv("PATH", f"{slow.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(provenance, "_GIT_TIMEOUT", 600)
    monkeypatch.chdir(project)
    with init():
        pass
    found = wait_until(lambda: read_provenance(open_store(storage), "lm", 1))["git"]
    assert (found["commit"], found["dirty"]) == ("abc123", None)


def test_a_run_needs_neither_git_nor_a_place_for_its_provenance(init, storage, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")

    class RefusesProvenance(FilesystemStore):
        def put(self, key, data):
            if key.endswith("provenance.json"):
                raise errors.StorageError("no room")
            super().put(key, data)

    for place in (storage, RefusesProvenance(storage)):
        with init(checkpoint_storage=place):
            pass
    assert read_provenance(open_store(storage), "lm", 1)["git"] is None
    assert "provenance could not be stored" in caplog.text
    assert det.open_run("lm", storage).state == "completed"
