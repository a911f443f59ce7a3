"""`load()`, downloads of some files, and `det-lite checkpoints export`."""

import pathlib

import numpy
import pytest
import safetensors.numpy

from determined_lite import core, errors, load, open_run
from determined_lite._internal.checkpoint.read import StateFiles
from tests.cli.support import as_json, det_lite
from tests.results.test_copy import objects
from tests.support.processes import run_script, write_script
from tests.support.training import make_run


def weights(value):
    layer = {"mask": numpy.array([True, False, True]), "weight": numpy.full((2, 3), value, "f8")}
    return {"layer": layer, "empty": numpy.zeros((0, 2), "f2"), "scalar": numpy.array(value, "i4")}


def save(storage, *steps, **entries):
    with core.init(checkpoint_storage=storage, run="lm") as ctx:
        ctx.checkpoint.resume({"model": weights(0), "other": {"x": numpy.zeros(2)}, **entries})
        for step in steps:
            ctx.checkpoint.save({"model": weights(step), "other": {"x": numpy.ones(2)}, **entries}, step)


def test_load_and_export_take_every_name_and_write_nothing_to_the_storage(any_storage, tmp_path):
    save(any_storage, 1, 2)
    before, first = objects(any_storage), open_run("lm", any_storage).checkpoint(1)
    names = [
        ("lm@latest", 2),
        ("lm@1", 1),
        (first, 1),
        (first.url, 1),
        (first.download(tmp_path / "copy"), 1),
    ]
    for name, step in names:
        model = weights(0)
        assert load(name, {"model": model}, any_storage) == step
        numpy.testing.assert_equal(model, weights(step))

    facts = as_json("checkpoints", "export", first.url, tmp_path / "out")

    exported, wanted = safetensors.numpy.load_file(facts["path"]), weights(1)
    wanted |= {f"layer.{key}": value for key, value in wanted.pop("layer").items()}
    numpy.testing.assert_equal(exported, wanted)
    assert {key: it.dtype for key, it in exported.items()} == {key: it.dtype for key, it in wanted.items()}
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    assert objects(any_storage) == before


def test_only_the_named_entries_are_read_and_damage_changes_nothing(storage, tmp_path):
    save(storage, 1)
    det_lite("checkpoints", "export", "lm@1", tmp_path)
    good = (tmp_path / "model.safetensors").read_bytes()
    path = next(pathlib.Path(storage).glob("*/model-*.safetensors"))
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    state = {"other": {"x": numpy.zeros(2)}, "model": weights(0)}

    with pytest.raises(errors.CheckpointCorrupt, match=path.name):
        load("lm@1", state)
    assert not state["other"]["x"].any()
    assert load("lm@1", {"other": state["other"]}) == 1
    assert "--overwrite" in det_lite("checkpoints", "export", "lm@1", tmp_path, expect=1).stderr
    assert "checksum" in det_lite("checkpoints", "export", "lm@1", tmp_path, "--overwrite", expect=1).stderr
    assert [it.read_bytes() for it in tmp_path.iterdir()] == [good]


def test_mistakes_are_explained(storage, tmp_path):
    save(storage, 1, odd={"z": numpy.ones(2, complex)}, numbers={"a": 1})
    make_run(storage, [1], "files")
    for name, state, error, message in (
        ("lm@1", {"modle": {}}, errors.StateMismatch, "'model'"),
        ("lm@1", {"other": {"x": numpy.zeros(3)}}, errors.StateMismatch, "shape"),
        ("lm@1", {}, ValueError, "empty"),
        ("lm@5", {"model": {}}, errors.CheckpointNotFound, "nearest"),
        ("lm", {"model": {}}, errors.CheckpointNotFound, "lm@latest"),
        ("no/folder", {"model": {}}, errors.CheckpointNotFound, "no folder"),
        ("files@1", {"model": {}}, errors.StateMismatch, "download"),
    ):
        with pytest.raises(error, match=message):
            load(name, state)
    for entry, message in (("odd", "cannot describe"), ("numbers", "no tensors"), ("none", "no entry")):
        arguments = ["export", "lm@1", tmp_path / "out", "--entry", entry]
        assert message in det_lite("checkpoints", *arguments, expect=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.timeout(45)  # less than the wait for a file that only rank 0 can see
def test_the_latest_is_looked_up_again_if_retention_deletes_it_meanwhile(storage, monkeypatch):
    save(storage, 1)

    def delete_and_map(files, entries):
        monkeypatch.setattr(StateFiles, "map", real)
        save(storage, 2)
        det_lite("gc", "lm", "--keep-latest", 1, "--yes")
        return real(files, entries)

    real, model = StateFiles.map, weights(0)
    monkeypatch.setattr(StateFiles, "map", delete_and_map)
    assert load("lm@latest", {"model": model}) == model["scalar"] == 2


def test_downloads_select_files(storage, tmp_path):
    with core.init(run="lm") as ctx, ctx.checkpoint.store_path({"steps_completed": 1}) as (folder, _):
        for path in ("config.json", "weights.bin", "tokenizer/vocab.txt"):
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(path)
    checkpoint = open_run("lm").checkpoint(1)

    det_lite(
        "checkpoints", "download", "lm@1", tmp_path / "a", "--include", "c*.json", "--include", "tokenizer"
    )
    checkpoint.download(tmp_path / "b", "*.bin")
    checkpoint.download(tmp_path / "c", lambda path: path.endswith(".txt"))

    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert found == {"a/config.json", "a/tokenizer/vocab.txt", "b/weights.bin", "c/tokenizer/vocab.txt"}
    result = det_lite("checkpoints", "download", "lm@1", tmp_path / "d", "--include", "*.pt", expect=2)
    assert "It has config.json" in result.stderr
    assert not (tmp_path / "d").exists()


@pytest.mark.slow
def test_export_needs_far_less_memory_than_one_tensor(storage, tmp_path):
    size = 256 << 20
    save(storage, 1, big={"weight": numpy.ones(size, "u1")})
    script = """
        import atexit, re, sys
        from determined_lite import cli
        status = lambda: open("/proc/self/status").read()
        atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status())[1], "torch" in sys.modules))
        cli.main()
    """
    write_script(tmp_path / "measure.py", script)
    output = run_script(tmp_path, "measure.py", "checkpoints", "export", "lm@1", "out", "--entry", "big")
    peak, has_torch = output.split()[-2:]
    assert (tmp_path / "out/model.safetensors").stat().st_size > size
    assert int(peak) << 10 < size / 3
    assert has_torch == "False"


def test_export_warns_only_of_values_that_are_not_tensors(storage, tmp_path):
    save(storage, 1, mixed={"weight": numpy.ones(2), "inner": {"version": 3}})
    assert det_lite("checkpoints", "export", "lm@1", tmp_path / "a").stderr == ""
    warning = det_lite("checkpoints", "export", "lm@1", tmp_path / "b", "--entry", "mixed").stderr
    assert warning == "det-lite: Left out, because safetensors holds only tensors: 'inner.version'.\n"
