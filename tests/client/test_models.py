import pathlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import determined_lite
from determined_lite import core, errors, open_run
from determined_lite._internal.record.log.copying import LogCopy
from determined_lite._internal.record.models.model_log import ModelLog
from determined_lite._internal.storage.locate import open_store
from determined_lite.common.api.errors import APIException, NotFoundException
from determined_lite.experimental import Determined, client
from tests.cli.support import as_json, det_lite
from tests.course.support import column, train
from tests.support.processes import run_script
from tests.support.training import make_run, restore, save, saved_steps


def pins(storage=None, run="job"):
    return [it.model_versions for it in open_run(run, storage).checkpoints()]


def before_the_next(monkeypatch, method, action):
    """Let another process act just before a model's log does this."""
    real = getattr(ModelLog, method)

    def late(*arguments):
        monkeypatch.setattr(ModelLog, method, real)
        action()
        return real(*arguments)

    monkeypatch.setattr(ModelLog, method, late)


def test_a_version_works_wherever_a_checkpoint_is_named(storage, tmp_path):
    train(storage, "job", 6)
    assert "as lm:1" in det_lite("models", "register", "lm", "job@2", "--notes", "early").stdout
    second = as_json("models", "register", "lm", "job@best")
    assert (second["version"], second["run"], second["steps_completed"]) == (2, "job", 4)
    assert [(it["name"], it["versions"], it["latest"]) for it in as_json("models")] == [("lm", 2, 2)]
    assert re.search(r"1 +\w{8} +job +2 +loss=2 .* early", det_lite("models", "show", "lm").stdout)
    assert "lm" in det_lite("models", "list").stdout

    assert determined_lite.load("lm:1", {"model": {}}) == 2
    assert determined_lite.load(second["url"], {"model": {}}, tmp_path) == 4
    assert as_json("show", "lm:latest")["pins"] == ["model lm:2"]
    assert as_json("checkpoints", "download", "lm:2", tmp_path / "out")["uuid"] == second["uuid"]
    assert train(storage, "fork", 6, fork="lm:latest") == 4
    assert column(storage, "fork") == column(storage, "job")
    with core.init(run="warm", warm_start="lm:1") as ctx:
        ctx.checkpoint.resume({"model": (model := {})})
        assert model["weight"] == column(storage, "job")[1]
        assert ctx.checkpoint.get_metadata("lm:2")["steps_completed"] == 4
    open_run("job").checkpoint(6).register("lm")
    assert train(storage, "fork", 6, fork="lm:latest") == 6  # It is not forked again.
    det_lite("rewind", "lm:2", "--yes")
    assert saved_steps(storage) == [2, 4]
    assert "The newest: 1, 2, 3" in det_lite("show", "lm:7", expect=1).stderr
    assert "'lm'?" in det_lite("checkpoints", "verify", "lmm:1", expect=1).stderr


def test_nothing_deletes_a_version(storage, caplog):
    with core.init(run="job", keep=core.Keep(latest=1)) as ctx:
        first = save(ctx, 1)
        assert open_run("job").checkpoint().register("lm") == "lm:1"
        save(ctx, 2)
        save(ctx, 3)
        ctx.checkpoint.delete("lm:1")
    assert "registered as lm:1" in caplog.text and saved_steps(storage) == [1, 3]
    checkpoint = client.get_checkpoint(first)
    for delete in (checkpoint.delete, lambda: checkpoint.remove_files(["step"])):
        with pytest.raises(errors.Error, match="registered as lm:1"):
            delete()
    assert "models remove" in det_lite("checkpoints", "unpin", "lm:1", "--all").stdout
    det_lite("gc", "job", "--keep-latest", 1, "--yes")
    assert "models remove" in det_lite("gc", "job", "--remove", "--ignore-pins", "--yes").stdout
    with core.init(run="later", warm_start="lm:1") as ctx:
        assert restore(ctx) == 1
    assert client.get_model("lm").get_version().checkpoint.training is None
    det_lite("gc", "later", "--remove", "--yes")

    det_lite("models", "remove", "lm:1", expect=1)
    assert "number" in det_lite("models", "remove", "lm:latest", "--yes", expect=2).stderr
    det_lite("models", "remove", "lm:1", "--yes")
    det_lite("gc", "--yes")
    assert not pathlib.Path(storage, first).exists()


def test_a_deletion_that_wins_the_race_leaves_no_version(storage, monkeypatch):
    first, _ = make_run(storage, [1, 2])
    model = client.create_model("lm")
    before_the_next(monkeypatch, "pin", lambda: det_lite("gc", "job", "--keep-latest", 1, "--yes"))
    with pytest.raises(NotFoundException, match="deleted"):
        model.register_version(first)
    assert model.get_version() is None


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        (("gc", "job", "--keep-latest", 1, "--yes"), [["lm:1"], []]),
        (("models", "register", "lm", "job@2"), [["lm:2"], ["lm:1"]]),
        (("models", "register", "lm", "job@1"), [["lm:1", "lm:2"], []]),
        (("checkpoints", "unpin", "job@1", "--all"), [["lm:2"], []]),
    ],
)
def test_a_rival_acts_between_the_pin_and_the_version(storage, monkeypatch, rival, expected):
    first, _ = make_run(storage, [1, 2])
    model = client.create_model("lm")
    before_the_next(monkeypatch, "_write", lambda: det_lite(*rival))
    assert model.register_version(first).checkpoint.uuid == first
    assert pins() == expected


@pytest.mark.slow
def test_writers_at_once_get_a_number_each(any_storage):
    uuids = make_run(any_storage, range(1, 4))
    with ThreadPoolExecutor(3) as pool:
        names = list(
            pool.map(lambda it: open_run("job", any_storage).checkpoint(it).register("lm"), [1, 2, 3])
        )
    assert sorted(names) == ["lm:1", "lm:2", "lm:3"] and pins(any_storage) == [[name] for name in names]
    assert [Determined(checkpoint_storage=any_storage).get_checkpoint(it).uuid for it in names] == uuids


@pytest.mark.slow
def test_a_crash_at_any_operation_leaves_no_version_unpinned(tmp_path):
    root = pathlib.Path(__file__).parents[2]
    output = run_script(tmp_path, "-m", "tests.client.crashing", tmp_path, env={"PYTHONPATH": root})
    assert re.findall(r"crashed at \d\d+ operations, and left (.*)", output) == ["['lm:1']", "['lm:2']", "[]"]


def test_a_model_through_its_life(storage, monkeypatch):
    first, second = make_run(storage, [1, 2])
    monkeypatch.setenv("HF_TOKEN", secret := "hf_" + "a1B2" * 9)
    model = client.create_model("my model", f"Fetched with {secret}", {"a": 1}, ["x", "y"])
    client.create_model("other").set_labels(["y"])
    with pytest.raises(APIException, match="already exists"):
        client.create_model("my model")
    client.get_model(model.model_id).add_metadata({"b": 2})
    model.add_metadata({"c": 3})
    model.remove_metadata(["a"])
    assert model.metadata == {"b": 2, "c": 3} and secret not in model.description
    assert client.get_model_labels() == ["y", "x"]

    version = model.register_version(first)
    version.set_name("first")
    for number in range(35):  # This makes the log write a snapshot.
        version.set_notes(f"note {number}")
    model.register_version("job@2")
    model.archive()
    for change in (version.delete, lambda: model.register_version(first), lambda: model.set_description("")):
        with pytest.raises(errors.Error, match="archived"):
            change()
    model.unarchive()
    found = [(it.model_version, it.name, it.notes) for it in client.get_model("my model").list_versions()]
    assert found == [(2, "", ""), (1, "first", "note 34")]
    assert model.get_version().checkpoint.uuid == second and version.metadata["steps_completed"] == 1
    ranked = client.list_models(client.ModelSortBy.NUM_VERSIONS)
    assert [it.name for it in ranked] == ["other", "my model"]

    model.delete()
    assert pins() == [[], []] and [it.name for it in client.list_models()] == ["other"]
    with pytest.raises(NotFoundException):
        model.register_version(first)
    assert client.create_model("my model").register_version(first).model_version == 3


@pytest.mark.parametrize("name", ["", "12", "a/b", "a@b", "a:1", "../runs"])
def test_a_bad_name_is_refused(storage, name):
    with pytest.raises(ValueError, match="model name"):
        client.create_model(name)


def test_only_a_checkpoint_of_a_run_in_this_storage_is_registered(storage, tmp_path):
    make_run(tmp_path, [1])
    url = open_run("job", tmp_path).checkpoint().url
    assert "share one storage" in det_lite("models", "register", "lm", url, expect=2).stderr
    (foreign := pathlib.Path(storage, "0c1f3f0e-0000-4000-8000-000000000000")).mkdir()
    (foreign / "weights").write_text("by Determined")
    assert "det-lite import" in det_lite("models", "register", "lm", foreign.name, expect=1).stderr
    assert as_json("models") == []
    folder = pathlib.Path(client.get_checkpoint(foreign.name).download(tmp_path / "out"))
    assert sorted(file.name for file in folder.iterdir()) == ["metadata.json", "weights"]


@pytest.mark.parametrize("lost", ["0000000000.json", "0000000001.json", "*"])
def test_a_repair_brings_versions_back_from_their_pins(storage, lost):
    uuids = make_run(storage, [1, 2])
    for checkpoint in open_run("job").checkpoints():
        checkpoint.register("lm")
    for file in (folder := pathlib.Path(storage, ".det-lite/models/lm")).glob(f"log*/{lost}"):
        file.write_text("damaged")
    assert "det-lite repair --model lm" in det_lite("show", "lm:1", expect=1).stderr
    if lost == "*":
        shutil.rmtree(folder)
    det_lite("repair", "--model", "lm", "--yes")
    assert [it["uuid"] for it in as_json("models", "show", "lm")["versions"]] == uuids
    assert open_run("job").checkpoint().register("lm") == "lm:3"
    assert as_json("repair", "--model", "lm")["plan"] == []


def test_a_repair_of_the_run_restores_a_lost_pin(storage):
    make_run(storage, [1])
    open_run("job").checkpoint().register("lm")
    for file in pathlib.Path(storage, ".det-lite/runs/job").glob("log*/*"):
        if '"pins"' in file.read_text():
            file.write_text("damaged")
    det_lite("repair", "job", "--yes")
    assert pins() == [["lm:1"]]


def test_a_model_is_copied_with_its_checkpoints(storage, tmp_path):
    uuids = [*make_run(storage, [1]), *make_run(storage, [1], "gone")]
    open_run("job").checkpoint().register("lm")
    det_lite("copy", "--model", "lm", tmp_path)
    open_run("gone").checkpoint().register("lm")
    det_lite("gc", "gone", "--remove", "--yes")
    det_lite("copy", "--model", "lm", tmp_path)
    assert pins(tmp_path) == [["lm:1"]]
    for number, uuid in enumerate(uuids, 1):
        assert as_json("checkpoints", "verify", f"lm:{number}", "--storage", tmp_path)["uuid"] == uuid

    det_lite("copy", "job", alone := tmp_path / "alone")  # Its pin has no version there.
    det_lite("checkpoints", "unpin", "job@1", "--all", "--storage", alone)
    assert pins(alone) == [[]] and not ModelLog(open_store(alone), "lm").length


@pytest.mark.parametrize("log", ["runs/job", "models/lm"])
def test_an_interrupted_copy_of_a_model_can_be_cancelled(storage, tmp_path, monkeypatch, log):
    def publish(copy, entries, real=LogCopy.publish):
        if copy.files.prefix.endswith(log):
            raise errors.StorageError("The disk is full.")
        real(copy, entries)

    [uuid] = make_run(storage, [1])
    open_run("job").checkpoint().register("lm")
    with monkeypatch.context() as patch:
        patch.setattr(LogCopy, "publish", publish)
        det_lite("copy", "--model", "lm", tmp_path, expect=1)
    det_lite("copy", "--model", "lm", tmp_path, "--cancel")
    det_lite("copy", "--model", "lm", tmp_path, "--cancel", expect=1)
    assert (tmp_path / uuid).exists() == (log == "models/lm")
    det_lite("copy", "--model", "lm", tmp_path)
    assert as_json("checkpoints", "verify", "lm:1", "--storage", tmp_path)["uuid"] == uuid
