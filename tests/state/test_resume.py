"""Choosing, checking and loading a checkpoint."""

import resource
import shutil

import pytest
import torch
import xxhash
from torch import nn

from determined_lite import data, errors, open_run
from determined_lite._internal.state import generators
from determined_lite._internal.storage.locate import open_store
from tests.state.support import (
    bits,
    draws,
    edit_json,
    flip_last_byte,
    resume,
    save,
    saved_steps,
    seed_everything,
    start,
    tensor_files,
    trained,
)
from tests.support.ranks import run_ranks


def save_steps(storage, *steps):
    with start(storage) as ctx:
        return [ctx.checkpoint.save({"weights": torch.full((3,), step)}, step).uuid for step in steps]


def resumed_weights(storage, **options):
    weights = torch.full((3,), -1)
    return resume(storage, {"weights": weights}, **options), weights[0].item()


def test_a_first_start_changes_nothing(tmp_path):
    assert resumed_weights(tmp_path) == (0, -1)


def test_the_last_committed_save_wins_and_exports_are_passed_over(tmp_path):
    with start(tmp_path) as ctx:
        for step in (9, 4):
            ctx.checkpoint.save({"weights": torch.full((3,), step)}, step).wait()
        with ctx.checkpoint.store_path({"steps_completed": 10}) as (folder, _):
            (folder / "model.onnx").write_text("exported")
    assert resumed_weights(tmp_path) == (4, 4)


def test_the_generators_continue(tmp_path):
    seed_everything(1)
    draws()  # leaves a cached Gaussian in Python's and NumPy's state
    save(tmp_path, {})
    expected = draws(), draws()
    seed_everything(2)
    resume(tmp_path, {})
    assert (draws(), draws()) == expected


@pytest.mark.parametrize("library", ["python", "numpy", "torch"])
def test_a_generator_that_cannot_be_restored_is_never_skipped(tmp_path, monkeypatch, library):
    states = generators.capture()
    states[library] = {"bit_generator": "MT19937"} if library == "numpy" else states[library][:2]
    monkeypatch.setattr(generators, "capture", lambda: states)
    save_steps(tmp_path, 1)
    with pytest.raises(errors.CheckpointCorrupt, match=r"rank-0\.json"):
        resumed_weights(tmp_path)


@pytest.mark.parametrize("file", ["weights-00000.safetensors", "rank-0.json", "state.json"])
@pytest.mark.parametrize("damage", [flip_last_byte, lambda p: p.unlink(), lambda p: p.write_bytes(b"")])
def test_a_damaged_checkpoint_is_passed_over_loudly(tmp_path, caplog, file, damage):
    _, newest = save_steps(tmp_path, 1, 2)
    damage(tmp_path / newest / file)
    assert resumed_weights(tmp_path) == (1, 1)
    assert newest in caplog.text and file in caplog.text


@pytest.mark.slow
def test_a_bucket_is_verified_too_and_leaves_nothing_staged(moto_storage, tmp_path, monkeypatch):
    monkeypatch.setenv("DET_LITE_STAGING", str(tmp_path))
    store, key = open_store(moto_storage), f"{save_steps(moto_storage, 1, 2)[1]}/weights-00000.safetensors"
    store.put(key, store.get(key)[:-1] + b"\1")
    assert resumed_weights(moto_storage) == (1, 1)
    with start(moto_storage) as ctx:
        for _ in ("into memory", "through a staging folder"):
            state = {"weights": torch.full((3,), -1)}
            assert ctx.checkpoint.resume(state) == 1 and state["weights"].eq(1).all()
    assert not list(tmp_path.rglob("*.safetensors"))


def test_when_all_are_damaged_nothing_is_changed_and_no_fresh_start_is_made(tmp_path):
    with start(tmp_path) as ctx:
        uuids = [ctx.checkpoint.save({"a": torch.ones(2), "b": torch.ones(2)}, step).uuid for step in (1, 2)]
    for uuid in uuids:
        flip_last_byte(tensor_files(tmp_path, uuid)[-1])
    for _ in range(2):
        state = {"a": torch.zeros(2), "b": torch.zeros(2)}
        with pytest.raises(errors.CheckpointCorrupt, match="Every checkpoint"):
            resume(tmp_path, state)
        assert not state["a"].any()


def test_unreadable_storage_is_no_reason_to_fall_back(tmp_path):
    _, newest = save_steps(tmp_path, 1, 2)
    [file] = tensor_files(tmp_path, newest)
    file.rename(tmp_path / "aside"), file.mkdir()
    with pytest.raises(errors.StorageError, match="Cannot read"):
        resumed_weights(tmp_path)
    file.rmdir(), (tmp_path / "aside").rename(file)
    assert resumed_weights(tmp_path) == (2, 2)


class Average:
    def __init__(self, size):
        self.mean = torch.rand(size)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def test_what_does_not_fit_is_named_before_anything_changes(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(2, 3))
        optimizer = trained(model)
        return {
            "first": torch.rand(2),
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
            "average": Average(2),
            "data": data.ResumableLoader(range(5)),
            "nested": {"t": torch.ones(2)},
        }

    save(tmp_path, build())
    misfits = [
        (
            "model",
            nn.Sequential(nn.Linear(2, 4)),
            r"state\['model'\]\['0.weight'\] has shape \(4, 2\).*\(3, 2\)",
        ),
        ("model", nn.Sequential(nn.Linear(2, 3), nn.Linear(1, 1)), "has '1.bias', '1.weight'"),
        ("model", nn.Sequential(nn.Linear(2, 3, bias=False)), "lacks '0.bias'"),
        ("model", nn.Sequential(nn.Linear(2, 3)).double(), "is torch.float64"),
        ("optimizer", trained(nn.Linear(5, 3)), r"state\['optimizer'\]\['state'\]\[0\].*\(3, 5\).*\(3, 2\)"),
        ("optimizer", trained(nn.Linear(2, 3, bias=False)), r"groups of \[1\] parameters"),
        ("optimizer", trained(nn.Linear(2, 3), torch.optim.SGD), "of type SGD.*Adam"),
        ("scheduler", torch.optim.lr_scheduler.LinearLR(trained(nn.Linear(1, 1))), "LinearLR.*StepLR"),
        ("average", Average(3), r"state\['average'\]\['mean'\] has shape"),
        ("data", data.ResumableLoader(range(6)), r"state\['data'\].*dataset_length is 6"),
        ("nested", {"t": torch.ones(3)}, r"state\['nested'\]\['t'\] has shape"),
        ("nested", [], "needs a list.*holds a dict"),
        ("new", [], "has no 'new'"),
    ]
    with start(tmp_path) as ctx:
        for name, misfit, message in misfits:
            state = build() | {name: misfit}
            before, generator = bits(state), torch.get_rng_state()
            with pytest.raises(errors.StateMismatch, match=message):
                ctx.checkpoint.resume(state)
            assert bits(state) == before and torch.equal(torch.get_rng_state(), generator)

        state = build()
        del state["optimizer"]
        with pytest.raises(errors.StateMismatch, match="also holds 'optimizer'"):
            ctx.checkpoint.resume(state)
        with pytest.raises(TypeError, match="meta"):
            ctx.checkpoint.resume(build() | {"model": nn.Sequential(nn.Linear(2, 3, device="meta"))})
        assert ctx.checkpoint.resume(state | {"optimizer": None}) == 1


def test_optimizer_state_saved_as_a_dict_is_checked_against_the_parameters(tmp_path):
    save(tmp_path, {"optimizer": trained(nn.Linear(2, 3)).state_dict()})
    with pytest.raises(errors.StateMismatch, match=r"\[0\]\['exp_avg'\] has shape \(3, 5\)"):
        resume(tmp_path, {"optimizer": trained(nn.Linear(5, 3))})


def test_after_a_failed_load_saves_are_refused(tmp_path):
    class Broken(Average):
        def load_state_dict(self, state):
            raise KeyError("variance")

    save(tmp_path, {"weights": torch.ones(1), "average": Average(2)})
    state = {"weights": torch.zeros(1), "average": Broken(2)}
    with start(tmp_path) as ctx:
        with pytest.raises(errors.StateMismatch, match=r"state\['average'\].*KeyError: 'variance'"):
            ctx.checkpoint.resume(state)
        with pytest.raises(errors.StateMismatch, match="mixes old and new"):
            ctx.checkpoint.save(state, 2)
    assert saved_steps(tmp_path) == [1]


def test_loaded_tensors_do_not_depend_on_the_files(tmp_path):
    saved = {"optimizer": trained(nn.Linear(2, 3)), "average": Average(2), "nested": {"t": torch.ones(2)}}
    loaded = {"optimizer": trained(nn.Linear(2, 3)), "average": Average(2), "nested": {}}
    uuid = save(tmp_path, saved)
    resume(tmp_path, loaded)
    for path in tensor_files(tmp_path, uuid):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert bits(loaded) == bits(saved)


def resume_with_few_descriptors(rank, storage):
    saved, loaded = ({str(n): torch.rand(2) for n in range(150)} for _ in range(2))
    save(storage, saved)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return resume(storage, loaded), bits(loaded) == bits(saved)


def test_a_checkpoint_may_have_more_files_than_may_be_open(tmp_path):
    assert run_ranks(resume_with_few_descriptors, 1, tmp_path) == [(1, True)]


@pytest.mark.parametrize("by", ["id", "path"])
def test_a_warm_start_loads_only_what_is_asked_for_and_only_once(tmp_path, by):
    source = nn.Linear(2, 3)
    uuid = save(tmp_path, {"model": source, "optimizer": trained(source)}, 50, run="source")
    options = {"warm_start": uuid if by == "id" else shutil.copytree(tmp_path / uuid, tmp_path / "a copy")}
    model = nn.Linear(2, 3).double()
    state = {"model": model, "progress": {"new": True}}
    with start(tmp_path, **options) as ctx:
        with pytest.raises(errors.StateMismatch, match=r"has no 'progress'.*warm=\["):
            ctx.checkpoint.resume(state)
        seed_everything(3)
        assert ctx.checkpoint.resume(state, warm=["model"]) == 0
        after = draws()
        assert bits(model) == bits(source.double()) and state["progress"] == {"new": True}
        model.bias.data.zero_()
        ctx.checkpoint.save(state, 1)
    seed_everything(3)
    assert after == draws()

    model.bias.data.fill_(1)
    assert resume(tmp_path, state, **options) == 1 and not model.bias.any()


def test_a_modules_own_load_state_dict_may_adapt_only_a_warm_start(tmp_path):
    class Lenient(nn.Sequential):
        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    source, larger = nn.Sequential(nn.Linear(1, 1)), Lenient(nn.Linear(1, 1), nn.Linear(1, 1))
    uuid = save(tmp_path, {"model": source})
    with pytest.raises(errors.StateMismatch, match=r"1\.bias"):
        resume(tmp_path, {"model": larger})
    resume(tmp_path, {"model": larger}, run="warm", warm_start=uuid)
    assert bits(larger[0]) == bits(source[0])


def test_a_warm_start_from_something_else_says_what_to_do(tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export" / "model.pt").write_text("weights")
    for source in ("export", "export/model.pt"):
        with pytest.raises(errors.StateMismatch, match="restore_path"):
            resumed_weights(tmp_path / "storage", warm_start=tmp_path / source)


def rewrite_rank_file(folder, change):
    edit_json(folder / "rank-0.json", change)
    content = (folder / "rank-0.json").read_bytes()
    entry = {"size": len(content), "xxh3_128": xxhash.xxh3_128_hexdigest(content)}
    edit_json(folder / "state.json", lambda index: index["files"].update({"rank-0.json": entry}))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda f: edit_json(f / "state.json", lambda i: i.update(format=3)), errors.NewerFormat, "Upgrade"),
        (lambda f: flip_last_byte(f / "weights-00000.safetensors"), errors.CheckpointCorrupt, "differs"),
        (lambda f: (f / "state.json").write_text("[1"), errors.CheckpointCorrupt, "state.json.*damaged"),
        (lambda f: (f / "state.json").write_text("{}"), errors.CheckpointCorrupt, "state.json.*damaged"),
        (
            lambda f: edit_json(
                f / "state.json", lambda i: i["files"].update({"../x": i["files"]["rank-0.json"]})
            ),
            errors.CheckpointCorrupt,
            "state.json.*damaged",
        ),
        (
            lambda f: rewrite_rank_file(f, lambda r: r["tensors"].clear()),
            errors.CheckpointCorrupt,
            "rank-0.json",
        ),
    ],
)
def test_a_downloaded_copy_verifies_itself(tmp_path, change, error, message):
    save_steps(tmp_path / "first", 5)
    open_run("run", tmp_path / "first").checkpoints()[0].download(tmp_path / "copy")
    change(tmp_path / "copy")
    with pytest.raises(error, match=message):
        resumed_weights(tmp_path / "second", warm_start=tmp_path / "copy")


def test_bad_name_lists_are_refused_even_with_nothing_to_resume(tmp_path):
    with start(tmp_path) as ctx:
        with pytest.raises(TypeError, match="list of names"):
            ctx.checkpoint.resume({"model": []}, reshard="model")
        with pytest.raises(ValueError, match="modle"):
            ctx.checkpoint.resume({"model": []}, warm=["modle"])
