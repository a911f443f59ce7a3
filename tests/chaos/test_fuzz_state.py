"""Damages one file of a saved state, then calls `resume`."""

import collections
import json
import random
import shutil
import traceback

import numpy
import pytest
import torch
import xxhash

from determined_lite import core, data, errors
from tests.chaos import fuzzing


def state_at(step):
    torch.manual_seed(step)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    batches = data.ResumableLoader(range(8), batch_size=2, seed=0)
    for _ in range(step):
        model(next(batches).float()).sum().backward()
        optimizer.step()
    plain = {"step": step, "array": numpy.full(2, step), "seen": collections.deque([(step, b"x")], 3)}
    return {"model": model, "optimizer": optimizer, "data": batches, "plain": plain}


def described(state):
    return repr([each.state_dict() if hasattr(each, "state_dict") else each for each in state.values()])


class Saved:
    """A run with saves at steps 1 and 2. Each case damages the second, resumes, and mends it."""

    def __init__(self, ctx, storage):
        self._ctx = ctx
        uuids = [ctx.checkpoint.save(state_at(step), step).uuid for step in (1, 2)]
        ctx.checkpoint.wait()
        self.folder = storage / uuids[1]
        self._manifest = storage / f".det-lite/manifests/{uuids[1]}.json"
        self._sound = {path: path.read_bytes() for path in (self._manifest, *self.folder.iterdir())}
        self.problems = []

    def mend(self):
        for path, content in self._sound.items():
            path.write_bytes(content)

    def replace(self, name, content):
        """Replace a file, and update its checksums in the index and the manifest."""
        (self.folder / name).write_bytes(content)
        size, digest = len(content), xxhash.xxh3_128_hexdigest(content)
        manifest = fuzzing.body_of(self._manifest)
        manifest["files"] = [[name, size, digest] if row[0] == name else row for row in manifest["files"]]
        fuzzing.write_document(self._manifest, manifest)
        if name != "state.json":
            index = json.loads((self.folder / "state.json").read_bytes())
            index["files"][name] = {"size": size, "xxh3_128": digest}
            self.replace("state.json", json.dumps(index).encode())

    def resume(self, change):
        """The step and the state, or None after an error."""
        state = state_at(0)
        try:
            return self._ctx.checkpoint.resume(state), state
        except errors.Error:
            pass
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.problems.append(f"{change}: {error!r} at {place.filename}:{place.lineno}")
        finally:
            self.mend()
        return None


@pytest.fixture
def saved(scratch):
    generators = random.getstate(), numpy.random.get_state()
    with core.init(checkpoint_storage=scratch / "storage", run="job") as ctx, torch.random.fork_rng([]):
        yield (found := Saved(ctx, scratch / "storage"))
    random.setstate(generators[0])
    numpy.random.set_state(generators[1])
    assert not found.problems, "\n".join(found.problems)
    assert [path.name for path in scratch.iterdir()] == ["storage"]


def test_garbled_bytes_give_the_save_before(saved):
    draw, expected = fuzzing.generator("state"), described(state_at(1))
    paths = sorted(path for path in saved.folder.iterdir() if path.name != "metadata.json")
    for case in fuzzing.cases(30):
        path = draw.choice(paths)
        content = path.read_bytes()
        if (garbled := fuzzing.garbled(content, draw)) != content:
            path.write_bytes(garbled)
            step, state = saved.resume(f"{path.name} in case {case}")
            assert (step, described(state)) == (1, expected)


def test_a_wrong_index_never_gives_a_wrong_step_or_value(saved):
    draw, index = fuzzing.generator("index"), json.loads((saved.folder / "state.json").read_bytes())
    expected = {step: described(state_at(step)) for step in (1, 2)}
    for _ in fuzzing.cases(60):
        changed, change = fuzzing.reshaped(index, draw)
        if change in ("['steps_completed'] = 0", "['steps_completed'] = 1000000"):
            continue  # as valid as the true step
        saved.replace("state.json", json.dumps(changed).encode())
        if (found := saved.resume(change)) and described(found[1]) != expected.get(found[0]):
            saved.problems.append(f"{change}: it gave step {found[0]!r} with another step's values")


def test_a_wrong_tensor_header_never_gives_a_wrong_value(saved):
    draw, paths = fuzzing.generator("header"), sorted(saved.folder.glob("*.safetensors"))
    expected = {step: described(state_at(step)) for step in (1, 2)}
    for _ in fuzzing.cases(60):
        content = (path := draw.choice(paths)).read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        changed, change = fuzzing.reshaped(json.loads(content[8:end]), draw)
        header = json.dumps(changed).encode()
        header += b" " * (-len(header) % 8)
        saved.replace(path.name, len(header).to_bytes(8, "little") + header + content[end:])
        if (found := saved.resume(change)) and described(found[1]) != expected[found[0]]:
            saved.problems.append(f"{change}: it gave wrong values")


@pytest.mark.slow
def test_a_wrong_tree_loads_or_gives_our_error(saved):
    """A tree holds the user's own values, so a changed one may well be valid."""
    draw, tree = fuzzing.generator("tree"), json.loads((saved.folder / "rank-0.json").read_bytes())
    steps = collections.Counter()
    for _ in fuzzing.cases(200):
        changed, change = fuzzing.reshaped(tree, draw, [{"tensor": 0}, {"tensor": -1}, {"range": [0]}, "O"])
        saved.replace("rank-0.json", json.dumps(changed).encode())
        steps[(saved.resume(change) or [None])[0]] += 1
    assert steps.keys() <= {None, 1, 2} and steps[1]


def test_a_copy_whose_index_leads_outside_is_refused(saved, tmp_path_factory):
    copy = shutil.copytree(saved.folder, tmp_path_factory.mktemp("copy") / "checkpoint")
    index = json.loads((copy / "state.json").read_bytes())
    index["files"]["../outside"] = index["files"]["rank-0.json"]
    (copy / "state.json").write_text(json.dumps(index))
    shutil.copy(copy / "rank-0.json", copy.parent / "outside")
    with pytest.raises(errors.CheckpointCorrupt, match="not a relative path"):
        with core.init(checkpoint_storage=copy.parent / "storage", warm_start=copy) as ctx:
            ctx.checkpoint.resume(state_at(0))
