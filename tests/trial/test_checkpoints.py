"""Checkpoints that Determined wrote, ours as a starting point, and what callbacks do to them."""

import os
import pathlib
import pickle
import shutil
import sys

import pytest
import torch

import determined_lite
from determined_lite import core, errors, pytorch
from determined_lite._internal.maintenance import foreign, importing
from determined_lite._internal.storage.locate import open_store
from tests.state.test_overlap import WIDTH, copy_held_back
from tests.trial import model_def
from tests.trial.support import source_for, train, weights_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)

OURS = "determined_lite"


def without_own_generators(trial):
    """Determined does not save these."""
    trial.own = None
    trial.build_training_data_loader = lambda: trial.pytorch.DataLoader(SAMPLES, 4, shuffle=True)
    trial.build_validation_data_loader = lambda: trial.pytorch.DataLoader(SAMPLES, 4)


SAMPLES = [{"x": x, "y": x.sum().reshape(1)} for x in model_def.Noisy(18).inputs]


def simply(package, features=None, then=lambda trial: None, **arguments):
    def adapt(trial):
        trial.pytorch = sys.modules[type(trial).__module__].pytorch
        without_own_generators(trial)
        then(trial)

    return train(package, features or {}, adapt=adapt, **arguments)


def trained(result):
    return [event[2] for event in result.events if event[0] == "train"]


@pytest.fixture(scope="module")
def determineds(tmp_path_factory):
    """An unbroken run on Determined, and the folder of its checkpoint after the first epoch."""
    folder = tmp_path_factory.mktemp("determined")
    (folder / "project").mkdir()
    (folder / "project" / "model_def_of_determined.py").write_text(source_for(OURS))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder / "project")
        patch.setenv("XDG_DATA_HOME", str(folder))
        result = simply("determined")
    return result, folder / "determined" / result.saved[0]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["id", "folder", "import", "older layout"])
def test_a_trial_continues_from_determineds_checkpoint(determineds, way, tmp_path):
    unbroken, original = determineds
    folder = shutil.copytree(original, tmp_path / "storage" / original.name)
    arguments = {"init": {"checkpoint_storage": tmp_path / "storage", "run": "moved"}}
    if way == "import":
        importing.import_checkpoint(
            open_store(tmp_path / "storage"), "moved", foreign.find_checkpoint(folder), None
        )
    else:
        arguments["latest_checkpoint"] = folder.name if way == "id" else str(folder)
    if way == "older layout":
        make_older(folder)
    first = simply(OURS, seed=1, signal_at=8, **arguments)
    assert first.events[:2] == [("startup", 5, True), ("load_start", "by the callback", True)]
    second = simply(OURS, seed=1, **arguments)
    assert trained(first) + trained(second) == list(range(5, 13))
    assert second.weights == unbroken.weights
    assert first.reports + second.reports == [report for report in unbroken.reports if report[1] > 5]


def make_older(folder):
    """Singular keys, DDP's prefix, torch's format before 1.6, NumPy 1's names, and the older files."""
    contents = torch.load(folder / "state_dict.pth", weights_only=False)
    contents["model_state_dict"] = {f"module.{k}": v for k, v in contents.pop("models_state_dict")[0].items()}
    contents["optimizer_state_dict"] = contents.pop("optimizers_state_dict")[0]
    (folder / "state_dict.pth").unlink()
    (folder / "pedl").mkdir()
    torch.save(contents, path := folder / "pedl" / "state_dict.pth", _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"cnumpy._core.", b"cnumpy.core."))
    counters = pickle.loads((folder / "trial_state.pkl").read_bytes())
    counters["steps_completed"] = counters.pop("batches_trained")
    (folder / "trial_state.pkl").unlink()
    (folder / "workload_sequencer.pkl").write_bytes(pickle.dumps(counters))


def first_batch_of(**arguments):
    """The weights and the learning rate that training begins with."""
    seen = []

    def watch(trial):
        step = trial.train_batch

        def train_batch(**given):
            seen.append((given["batch_idx"], weights_of(trial), trial.optimizer.param_groups[0]["lr"]))
            return step(**given)

        trial.train_batch = train_batch

    simply(OURS, then=watch, seed=1, **arguments)
    return seen[0]


@pytest.mark.slow
def test_determineds_checkpoint_as_a_warm_start_and_for_inference(determineds):
    folder = determineds[1]
    saved = torch.load(folder / "state_dict.pth", weights_only=False)
    weights = {name: it.tolist() for name, it in saved["models_state_dict"][0].items()}
    rate = saved["optimizers_state_dict"][0]["param_groups"][0]["lr"]
    assert first_batch_of(init={"warm_start": folder}) == (0, weights, rate)
    assert first_batch_of(init={"warm_start": folder}, features={"lr": 0.02}) == (
        0,
        weights,
        pytest.approx(2 * rate),
    )
    assert weights_of(pytorch.load_trial_from_checkpoint_path(folder, model_def.Trial)) == weights


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("file", ["state_dict.pth", "trial_state.pkl"])
def test_loading_runs_no_code_from_a_file(file, tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    intruder = Intruder(tmp_path / "made")
    torch.save(
        {"models_state_dict": [intruder] if file == "state_dict.pth" else []}, folder / "state_dict.pth"
    )
    (folder / "trial_state.pkl").write_bytes(pickle.dumps({"trial_id": intruder}))
    with pytest.raises(errors.Error, match=r"refers to \w+\.mkdir"):
        simply(OURS, latest_checkpoint=folder)
    if file == "state_dict.pth":
        with pytest.raises(errors.StateMismatch, match="could run code"):
            pytorch.load_trial_from_checkpoint_path(folder, torch_load_kwargs={"weights_only": False})
    assert not intruder.path.exists()


def test_a_downloaded_checkpoint_of_ours_has_no_pickle_and_builds_its_trial(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "own_trial.py").write_text(source_for(OURS) + "\nimport own_helper\n")
    (project / "own_helper.py").write_text("")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(project)
        import own_trial

        hparams = {"global_batch_size": 4, "api_key": "Zq81hTk3mWx0Lp57"}
        with pytorch.init(hparams=hparams, checkpoint_storage=tmp_path / "runs") as context:
            pytorch.Trainer(trial := own_trial.Trial(context), context).fit(max_length=pytorch.Epoch(1))
            context._core.checkpoint.download(trial.saved[-1], folder := tmp_path / "downloaded")
    del sys.modules["own_trial"], sys.modules["own_helper"]
    shutil.rmtree(project)

    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    others = {name for name in files if not name.endswith((".json", ".safetensors"))}
    assert others == {"notes.txt", "code/own_trial.py", "code/own_helper.py"}
    assert files["notes.txt"].read_text() == "1 epochs"
    assert hparams["api_key"] not in files["load_data.json"].read_text()
    loaded = pytorch.load_trial_from_checkpoint_path(folder)
    assert isinstance(loaded.context, pytorch.CheckpointLoadContext)
    assert weights_of(loaded) == weights_of(trial)
    assert "own_trial" not in sys.modules and not (folder / "code" / "__pycache__").exists()


def test_another_runs_checkpoint_continues_exactly_or_as_a_warm_start(tmp_path, caplog):
    unbroken = train(OURS, {"aggregation": 3})
    storage = {"checkpoint_storage": tmp_path}
    stopped = train(OURS, {"aggregation": 3}, signal_at=2, init={**storage, "run": "first"})
    second = train(
        OURS, {"aggregation": 3}, latest_checkpoint=stopped.saved[-1], init={**storage, "run": "second"}
    )
    assert (trained(second)[0], second.weights) == (2, unbroken.weights)
    assert f"starts from checkpoint {stopped.saved[-1]}, at batch 2" in caplog.text
    assert first_batch_of(init={**storage, "run": "warm", "warm_start": "first@2"})[:2] == (
        0,
        stopped.weights,
    )


class Editor(pytorch.PyTorchCallback):
    def on_checkpoint_save_start(self, checkpoint):
        checkpoint["models_state_dict"][0]["3.bias"] = torch.tensor([7.0])


class Resetter(pytorch.PyTorchCallback):
    def on_checkpoint_load_start(self, checkpoint):
        assert checkpoint["models_state_dict"][0]["3.bias"] == 7
        checkpoint["models_state_dict"][0]["3.weight"] = torch.ones(1, 8)


def test_edits_reach_those_who_load_the_checkpoint_and_not_a_resume(tmp_path):
    def using(*callbacks):
        return lambda trial: setattr(trial, "build_callbacks", lambda: dict(enumerate(callbacks)))

    init = {"checkpoint_storage": tmp_path, "run": "edited"}
    stopped = simply(OURS, then=using(Editor()), signal_at=2, init=init)
    folder = tmp_path / determined_lite.open_run("edited", tmp_path).checkpoints()[-1].uuid
    exported = pytorch.load_trial_from_checkpoint_path(folder, model_def.Trial)
    assert weights_of(exported) == {**stopped.weights, "3.bias": [7.0]}

    def loaded_with(run, *callbacks):
        forked = {"checkpoint_storage": tmp_path, "run": run, "fork": "edited@2"}
        weights = simply(OURS, then=using(*callbacks), init=forked, max_length=pytorch.Batch(2)).weights
        return weights["3.bias"], weights["3.weight"]

    assert loaded_with("same", Editor()) == (stopped.weights["3.bias"], stopped.weights["3.weight"])
    assert loaded_with("reset", Resetter()) == ([7.0], [[1.0] * 8])


@pytest.mark.parametrize("name", ["state.json", "rank-1.json", "model-00000.safetensors", "../outside"])
def test_a_file_beside_the_state_cannot_replace_one_of_it(name):
    with core.init() as ctx:
        with pytest.raises(ValueError, match=name):
            ctx.checkpoint.save({"counts": [1]}, 1, files={name: b""})


def test_no_name_of_a_callbacks_file_costs_the_save(tmp_path, caplog):
    shard = "model-00001-of-00002.safetensors"  # as Transformers' save_pretrained() names them

    class Exporter(pytorch.PyTorchCallback):
        def on_checkpoint_write_end(self, checkpoint_dir):
            for name in (shard, "state.json"):
                pathlib.Path(checkpoint_dir, name).write_text(name)

    def export(trial):
        trial.build_callbacks = lambda: {"exporter": Exporter()}

    arguments = {"then": export, "init": {"checkpoint_storage": tmp_path, "run": "exporting"}}
    simply(OURS, signal_at=2, **arguments)
    assert trained(simply(OURS, max_length=pytorch.Batch(3), **arguments)) == [2]
    folder = tmp_path / determined_lite.open_run("exporting", tmp_path).checkpoint().uuid
    assert [(folder / name).read_text() for name in (shard, "callbacks/state.json")] == [shard, "state.json"]
    assert "stored as callbacks/state.json" in caplog.text


@pytest.mark.slow
def test_files_beside_an_overlapped_state_reach_a_bucket(moto_storage, tmp_path):
    state, loaded = {"model": torch.nn.Linear(WIDTH, WIDTH)}, {"model": torch.nn.Linear(WIDTH, WIDTH)}
    with core.init(checkpoint_storage=moto_storage) as ctx:
        for step in (1, 2):
            saved, files = state["model"].weight.clone(), {"a/b.txt": b"%d" % step, "c": b""}
            with copy_held_back():
                saving = ctx.checkpoint.save(state, step, files=files, overlap=True)
                assert torch._C._is_cow_tensor(state["model"].weight)
                state["model"].weight.data.add_(1)
                files.clear()
            saving.wait()  # Otherwise the next round could hold back this copy too.
        ctx.checkpoint.download(saving.uuid, tmp_path)
        assert ctx.checkpoint.resume(loaded) == 2 and loaded["model"].weight.equal(saved)
    assert ((tmp_path / "a/b.txt").read_bytes(), (tmp_path / "c").read_bytes()) == (b"2", b"")
