"""No known secret is stored, and no private file becomes readable."""

import os
import stat
import sys

import pytest

from determined_lite import core, hooks, open_run
from determined_lite._internal.tensorboard import events
from determined_lite._internal.util.secrets import MASK
from tests.support.processes import run_script, write_script
from tests.support.training import files_under


def holders(storage, secret):
    return [name for name, data in files_under(storage).items() if secret.encode() in data]


class Listener(hooks.Hook):
    def __init__(self):
        self.heard = []

    def on_metrics(self, report):
        self.heard.append(report.metrics)

    def on_checkpoint(self, checkpoint):
        self.heard.append(checkpoint.metadata)

    def on_alert(self, alert):
        self.heard.append(alert.title)

    def on_end(self, end):
        self.heard += [end.reason, end.traceback]


def test_secrets_of_hparams_and_variables_are_hidden_wherever_the_script_repeats_them(tmp_path, monkeypatch):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    first, second = "made-up-for-hparams", "made-up-for-variable"
    monkeypatch.setenv("GITLAB_TOKEN", second)
    text, listener = f"using {first} and {second}", Listener()
    hparams = {"service": {"api_key": first}, "note": text}
    with (
        pytest.raises(RuntimeError),
        core.init(checkpoint_storage=tmp_path, run="job", hparams=hparams, hooks=[listener]) as ctx,
    ):
        assert ctx.hparams == hparams
        ctx.train.report_training_metrics(1, {"said": [text]}, [{"said": text}])
        ctx.train.set_metadata({"said": text})
        ctx.train.set_status(text)
        ctx.alert(text)
        saved = ctx.checkpoint.save({"progress": {}}, 1, {"said": text, "page_token": "Zq81xT0pLm42Zq81"})
        assert ctx.checkpoint.get_metadata(saved.uuid) == {
            "said": f"using {MASK} and {MASK}",
            "page_token": "Zq81xT0pLm42Zq81",
            "steps_completed": 1,
        }
        writer = EventFileWriter(str(ctx.train.get_tensorboard_path()))
        writer.add_event(Event(step=1, summary={"value": [{"tag": text, "simple_value": 1}]}))
        writer.close()
        raise RuntimeError(text)

    assert holders(tmp_path, first) == holders(tmp_path, second) == []
    assert len(listener.heard) == 5 and "made-up" not in repr(listener.heard)
    (stored,) = tmp_path.rglob("events.out.tfevents.*")
    parsed = map(events.parse, events.read_chunk(stored, 0, stored.stat().st_size).records)
    assert any(value.tag.startswith("using ***") for event in parsed for value in event.summary.value)


def test_a_password_that_is_an_ordinary_word_or_a_path_leaves_metadata_alone(tmp_path):
    hparams = {"password": "postgres", "credentials": "/data/login"}
    metadata = {"database": "postgres", "log": "/data/login/today"}
    with core.init(checkpoint_storage=tmp_path, run="job", hparams=hparams) as ctx:
        ctx.train.set_metadata(metadata)
    assert open_run("job", tmp_path).metadata == metadata


def test_the_supervisor_hides_a_secret_that_only_the_script_knows(tmp_path):
    write_script(
        tmp_path / "train.py",
        """
        import sys
        from determined_lite import core

        settings = {"api_key": "made-up" + "\\\\from-a-file", "password": sys.argv[2]}
        print("before", settings)
        with core.init(hparams=settings):
            print("after", settings["api_key"])
        """,
    )
    command = ("--storage", "runs", "--", sys.executable, "train.py", "-p", "made-up-argument")
    run_script(tmp_path, "-m", "determined_lite", "run", *command)
    assert holders(tmp_path / "runs", "made-up") == []
    assert holders(tmp_path / "runs", f"after {MASK}\n")


def test_private_files_stay_private_in_storage_and_in_a_download(tmp_path):
    def modes(folder):
        return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("own*")}

    wanted = {"own": 0o600, "own-group": 0o640, "own-public": 0o644, "own-folder": 0o700}
    source, storage = tmp_path / "export", tmp_path / "runs"
    source.mkdir()
    for name, mode in wanted.items():
        (source / name).mkdir() if "folder" in name else (source / name).write_text("text")
        (source / name).chmod(mode)
    before = os.umask(0o022)
    try:
        with core.init(checkpoint_storage=storage) as ctx:
            uploaded = ctx.checkpoint.upload(source)
            ctx.checkpoint.download(uploaded, tmp_path / "copy")
            with ctx.checkpoint.store_path() as (path, linked):
                (path / "folder").symlink_to(source)
                (path / "own").symlink_to(source / "own")
    finally:
        os.umask(before)
    assert (
        modes(storage / uploaded) == modes(tmp_path / "copy") == modes(storage / linked / "folder") == wanted
    )
    assert stat.S_IMODE((storage / linked / "own").stat().st_mode) == 0o600
