import collections
import json
import os

import pytest
import safetensors.torch
import torch

import determined_lite
from determined_lite import core, errors
from determined_lite._internal.maintenance.foreign_files import outline
from determined_lite._internal.record import trackers
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.cli.support import det_lite


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch, _own_environment):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DET_LITE_STORAGE", str(tmp_path / "storage"))


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def write_ckpt(path, step, *, resumable=True, protocol=2, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = collections.OrderedDict(w=torch.full((4096,), float(step)))
    content = {**more, "epoch": 1, "global_step": step, "state_dict": weights}
    torch.save({**content, **({"optimizer_states": []} if resumable else {})}, path, pickle_protocol=protocol)
    return path


def imported(path, *options):
    return json.loads(det_lite("import", path, "--run", "job", "--json", *options).stdout)


def test_the_newest_complete_lightning_checkpoint_wins_and_nothing_is_unpickled(tmp_path):
    folder = tmp_path / "old/checkpoints"
    write_ckpt(folder / "step=90.ckpt", 90)
    newest = write_ckpt(folder / "v1/misnamed-step=5.ckpt", 100, hyper_parameters=MakesFolder())
    cut, holed = write_ckpt(folder / "step=110.ckpt", 110), write_ckpt(folder / "step=120.ckpt", 120)
    cut.write_bytes(cut.read_bytes()[:-30])
    holed.write_bytes(holed.read_bytes()[:4000] + bytes(4000) + holed.read_bytes()[8000:])
    (folder / "step=130.ckpt").touch()
    (folder / "step=140.ckpt").symlink_to("gone")
    write_ckpt(folder / "best.ckpt", 150, resumable=False)
    write_ckpt(folder / "last.ckpt", 80)
    write_ckpt(folder / "runs/of-another-run/trainer.ckpt", 160)
    (folder / "runs/.det-lite").mkdir()
    (tmp_path / "old/checkpoint-170").touch()

    result = det_lite("import", "old", "--run", "job")
    assert f"{newest} at step 100" in result.stdout
    for name in ("step=110", "step=120", "step=130", "step=140", "best"):
        assert f"Passing over {folder / name}.ckpt" in result.stderr
    assert not (tmp_path / "unpickled").exists()
    run = determined_lite.open_run("job")
    assert (run.state, [checkpoint.steps_completed for checkpoint in run.checkpoints()]) == (
        "preempted",
        [100],
    )

    with core.init(run="job", hparams={"lr": 0.1}, resume="must") as ctx:
        with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as restored:
            assert (restored / newest.name).read_bytes() == newest.read_bytes()
    with pytest.raises(errors.HparamsChanged):
        core.init(run="job", hparams={"lr": 0.2})


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("step", [0, 300, 70_000, 2**40])
def test_only_the_outermost_step_counts(tmp_path, protocol, step):
    before = {"callbacks": {"global_step": 7, "seen": {1, 2}, "pairs": [(1, "global_step", 9)] * 2}}
    assert outline(write_ckpt(tmp_path / "a.ckpt", step, protocol=protocol, **before)) == (step, 1, True)


def test_a_file_of_any_format_and_a_determined_folder_are_taken_whole(tmp_path):
    (tmp_path / "weights.npy").write_bytes(b"some other format")
    assert imported("weights.npy", "--step", 7)["steps_completed"] == 7
    (tmp_path / "folder/inner").mkdir(parents=True)
    write_ckpt(tmp_path / "folder/inner/model.ckpt", 3)
    (tmp_path / "folder/metadata.json").write_text('{"steps_completed": 12, "note": "kept"}')
    det_lite("import", "folder", "--run", "other")
    (checkpoint,) = determined_lite.open_run("other").checkpoints()
    assert checkpoint.metadata == {"steps_completed": 12, "note": "kept"}
    assert (checkpoint.download("copy") / "inner/model.ckpt").exists()


def test_a_folder_that_save_wrote_is_verified_and_resumed(tmp_path):
    with core.init(run="first") as ctx:
        ctx.checkpoint.save({"weights": torch.arange(3.0)}, 5)
    folder = determined_lite.open_run("first").checkpoints()[0].download(tmp_path / "copy")
    (file,) = folder.glob("*.safetensors")
    good = file.read_bytes()
    file.write_bytes(good[:-1] + b"\1")
    assert "is missing or damaged" in det_lite("import", folder, "--run", "job", expect=1).stderr
    assert determined_lite.open_run("job").checkpoints() == []

    file.write_bytes(good)
    imported(folder)
    weights = torch.zeros(3)
    with core.init(run="job", hparams={"lr": 1}) as ctx:
        assert ctx.checkpoint.resume({"weights": weights}) == 5
    assert weights.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        ({"wandb_run_id.txt": "\ufeffmy-long-id\r\n"}, "old", "my-long-id"),
        ({"wandb/offline-run-20260101_120000-a-b-c/files/x": ""}, "old/checkpoints", "a-b-c"),
        (
            {".wandb_id": "chosen", "wandb/run-20260101_120000-other/x": ""},
            "old/checkpoints/a.ckpt",
            "chosen",
        ),
        ({"wandb/run-20260101_120000-old/x": "", "wandb/run-20260102_120000-new/x": ""}, "old", "old"),
        ({"wandb_id.txt": ""}, "old", None),
    ],
)
def test_the_wandb_id_comes_along(tmp_path, files, path, expected):
    write_ckpt(tmp_path / "old/checkpoints/a.ckpt", 1)
    for name, text in files.items():
        (tmp_path / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "old" / name).write_text(text, encoding="utf-8")
    assert imported(path)["wandb_id"] == expected
    assert trackers.recorded(RunLog(open_store(), "job"), "wandb").get("id") == expected


def test_several_wandb_ids_need_a_choice_and_one_belongs_to_one_run(tmp_path):
    write_ckpt(tmp_path / "old/a.ckpt", 1)
    for name in ("one", "two"):
        (tmp_path / f"old/wandb/run-20260101_120000-{name}").mkdir(parents=True)
    assert "several W&B ids: one, two" in det_lite("import", "old", "--run", "job", expect=2).stderr
    assert imported("old", "--wandb-id", "two")["wandb_id"] == "two"
    assert (
        "belongs to run 'job'" in det_lite("import", "old", "--run", "b", "--wandb-id=two", expect=2).stderr
    )
    det_lite("import", "old", "--run", "b", "--no-wandb")


def test_bad_input_and_a_dry_run_write_nothing(tmp_path):
    good, cut = write_ckpt(tmp_path / "good.ckpt", 4), write_ckpt(tmp_path / "cut/a.ckpt", 4)
    cut.write_bytes(cut.read_bytes()[:500])
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty.pt").touch()
    torch.save({"global_step": 4}, tmp_path / "legacy.ckpt", _use_new_zipfile_serialization=False)
    (tmp_path / "cut.safetensors").write_bytes(safetensors.torch.save({"w": torch.ones(9)})[:-4])
    for words, code, message in [
        (["absent"], 2, "does not exist"),
        (["s3://bucket/a.ckpt"], 2, "local file or folder"),
        ([good, "--step", 5], 2, "is of step 4"),
        ([good, "--wandb-id", "a/b"], 2, "is not a W&B id"),
        (["cut"], 1, "no complete checkpoint"),
        ([cut], 1, "is cut short"),
        (["cut.safetensors"], 1, "is cut short"),
        (["legacy.ckpt"], 1, "is a bare pickle"),
        (["empty"], 1, "holds no files"),
        (["empty.pt"], 1, "is empty"),
    ]:
        assert message in det_lite("import", *words, "--run", "job", expect=code).stderr
    assert "Would import" in det_lite("import", good, "--run", "job", "--dry-run").stdout
    assert not (tmp_path / "storage").exists()

    imported(good)
    assert "has checkpoints already" in det_lite("import", good, "--run", "job", expect=1).stderr
    assert len(determined_lite.open_run("job").attempts) == 1
