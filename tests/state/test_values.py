"""What goes into save() comes out of resume()."""

import collections
import json
import math
import pathlib
import random

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings, strategies as st

from determined_lite import errors
from determined_lite._internal.state import arrays, tree
from tests.state.support import bits, resume, save, saved_steps, start, tensor_files, trained
from tests.support.processes import run_script, write_script

KEYS = (
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers(), st.text())
)
PLAIN = st.recursive(
    KEYS | st.floats() | st.complex_numbers() | st.frozensets(KEYS) | st.sets(st.integers()),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS | st.sampled_from(["tensor", "dict", "keys"]), inner)
    ),
    max_leaves=12,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(PLAIN)
def test_plain_values_pass_through_strict_json(value):
    text = json.dumps(tree.Encoder((), None).encode(value), allow_nan=False)
    assert bits(tree.decode(json.loads(text), None)) == bits(value)


def test_every_supported_value_round_trips(tmp_path):
    grid = torch.arange(24.0).reshape(2, 3, 4)
    waves = torch.randn(3, dtype=torch.complex64)
    dtypes = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float64 float8_e4m3fn complex128"
    values = {
        "dtypes": [grid[0, 0, :3].to(getattr(torch, name)) for name in dtypes.split()],
        "views": [grid, grid.mT, grid[:, 1], grid[..., ::2], grid[0, 0, :1].expand(3), waves, waves.conj()],
        "odd shapes": [torch.tensor(2.5), torch.empty(0, 3), torch.empty(0, 3), numpy.empty((2, 0))],
        "graph": torch.ones(2, requires_grad=True) * 2,
        "arrays": [
            numpy.arange(6).reshape(2, 3).T,
            numpy.array(1.5, dtype=">f4"),
            numpy.array(["a", "bcd"]),
            numpy.array([b"xyz"]),
            numpy.array(["2020-01-01"], dtype="datetime64[D]"),
            numpy.array([1j]),
        ],
        "scalars": [
            numpy.float32(0.1),
            numpy.float64(0.1),
            numpy.bool_(True),
            numpy.str_("a"),
            numpy.str_(""),
        ],
        "plain": {1: (1, [2.0]), "1": b"\0\xff", None: [math.inf, math.nan, -0.0], (1, 2): 2**200},
        "collections": [
            collections.Counter("aab"),
            collections.deque([1], 3),
            bytearray(b"a"),
            range(1, 9, 2),
        ],
        "default": collections.defaultdict(list, a=[1]),
        "torch": [torch.Size([1, 2]), torch.bfloat16, torch.device("cpu"), pathlib.Path("a/b")],
        "names": {"a.b": torch.zeros(1), "a": {"b": torch.ones(1)}, "\ud800": torch.ones(2)},
        "__metadata__": torch.ones(3),
    }
    uuid = save(tmp_path, {"../all values": values})
    loaded = {}
    assert resume(tmp_path, {"../all values": loaded}) == 1
    assert bits(loaded) == bits(values)
    assert loaded["default"]["new"] == []
    assert all(safetensors.torch.load_file(path) for path in tensor_files(tmp_path, uuid))


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(500, 40), torch.nn.Linear(40, 500)
        self.norm = torch.nn.BatchNorm1d(3)
        self.head.weight = self.embed.weight


def test_the_files_are_safetensors_and_json_with_tied_weights_once(tmp_path):
    model, fresh = Tied(), Tied()
    uuid = save(tmp_path, {"model": model})
    stored = {}
    for path in (tmp_path / uuid).iterdir():
        if path.suffix == ".json":
            json.loads(path.read_text())
        else:
            stored |= safetensors.torch.load_file(path)
    expected = {name: tensor for name, tensor in model.state_dict().items() if name != "head.weight"}
    assert bits(dict(sorted(stored.items()))) == bits(dict(sorted(expected.items())))

    resume(tmp_path, {"model": fresh})
    assert bits(fresh) == bits(model) and fresh.head.weight is fresh.embed.weight


def test_tensors_and_containers_are_refilled_in_place(tmp_path):
    def build(n):
        return {
            "weight": torch.nn.Parameter(torch.full((2,), n)),
            "array": numpy.full(2, n),
            "history": [n] * int(n),
            "seen": {n},
            "window": collections.deque([n], 4),
            "nested": {"inner": [torch.full((2,), n)], f"only {n}": n},
        }

    save(tmp_path, build(3.0))
    state = build(1.0)
    held, inner, tensor = dict(state), state["nested"]["inner"], state["nested"]["inner"][0]
    resume(tmp_path, state)
    assert bits(held) == bits(build(3.0))
    assert state["nested"]["inner"] is inner and inner[0] is tensor


def test_start_values_that_are_shared_or_empty_are_replaced(tmp_path):
    saved = {"a": torch.ones(2), "b": torch.ones(2) * 2, "rows": [[1], [2]], "log": torch.ones(3)}
    saved["total"] = torch.tensor(0.5)
    save(tmp_path, {"progress": saved})
    zeros = torch.zeros(2)
    progress = {"a": zeros, "b": zeros, "rows": [[]] * 2, "log": torch.empty(0), "total": torch.tensor(0)}
    resume(tmp_path, {"progress": progress})
    assert bits(progress) == bits(saved)


def test_entries_that_start_with_one_container_do_not_overwrite_each_other(tmp_path):
    save(tmp_path, {"params": {"w": 1}, "average": {"w": 2}, "best": {"of": {"w": 3}, "last": {"w": 1}}})
    params = {"w": 0}
    best = {"of": params, "last": params}
    with pytest.raises(
        errors.StateMismatch, match=r"state\['average'\] is the same object as state\['params"
    ):
        resume(tmp_path, {"params": params, "average": params, "best": best})
    resume(tmp_path, {"best": best, "params": params, "average": {}})
    assert (params, best) == ({"w": 1}, {"of": {"w": 3}, "last": {"w": 1}})


def test_a_container_stays_at_two_places_only_if_it_was_saved_so(tmp_path):
    losses = [1]
    save(tmp_path, {"log": {"all": losses, "train": losses, "best": [2], "last": [2]}})
    losses, first = [], []
    log = {"all": losses, "train": losses, "best": first, "last": first}
    resume(tmp_path, {"log": log})
    losses.append(3), first.append(4)
    assert log == {"all": [1, 3], "train": [1, 3], "best": [2, 4], "last": [2]}


def test_a_subclass_of_a_container_keeps_its_running_values(tmp_path):
    class Window(collections.deque):
        def __init__(self):
            super().__init__(maxlen=2)
            self.count, self.total, self.report = 0, torch.zeros(2), print

        def append(self, value):
            super().append(value)
            self.count, self.total = self.count + 1, self.total + value

    saved, loaded = Window(), Window()
    for value in (1, 2, 3):
        saved.append(value)
    save(tmp_path, {"window": saved})
    resume(tmp_path, {"window": loaded})
    assert (list(loaded), loaded.count, loaded.total.tolist(), loaded.report) == ([2, 3], 3, [6, 6], print)


def test_a_tensor_that_was_trained_needs_gradients_again(tmp_path):
    saved = [torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True), torch.ones(2)]
    save(tmp_path, {"added later": saved})
    loaded = []
    resume(tmp_path, {"added later": loaded})
    assert [(type(each), each.requires_grad) for each in loaded] == [
        (type(each), each.requires_grad) for each in saved
    ]


def test_a_gpu_is_counted_from_the_current_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    described = [arrays.describe_device(torch.device("cuda", index)) for index in (2, 3, 0)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert {arrays.saved_device(each).type for each in described} == {"cpu"}

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert [arrays.saved_device(each).index for each in described] == [0, 1, 2]
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, device: device)
    for start_value in (None, torch.tensor([]), torch.tensor(0.0)):
        assert arrays.TORCH.empty("torch.float32", (3,), described[1], start_value) == torch.device("cuda:1")


def test_generator_objects_and_unused_entries(tmp_path):
    def build(seed):
        makers = [
            random.Random,
            numpy.random.default_rng,
            numpy.random.RandomState,
            torch.Generator().manual_seed,
        ]
        return {str(number): make(seed) for number, make in enumerate(makers)} | {"scaler": None}

    def draw(state):
        return [state[name].random() for name in "012"], torch.rand((), generator=state["3"]).item()

    saved, loaded = build(1), build(2)
    save(tmp_path, saved)
    resume(tmp_path, loaded)
    assert draw(loaded) == draw(saved)


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "NAdam", "ASGD", "RMSprop", "Adagrad", "Adafactor"])
def test_optimizer_state_keeps_its_types_and_memory_format(tmp_path, kind):
    def build():
        return torch.nn.Conv2d(2, 3, 2).to(torch.bfloat16, memory_format=torch.channels_last)

    options = {"lr": 0.1, "momentum": 0.9} if kind == "SGD" else {}
    saved = trained(build(), getattr(torch.optim, kind), **options)
    loaded = getattr(torch.optim, kind)(build().parameters())
    save(tmp_path, {"optimizer": saved})
    resume(tmp_path, {"optimizer": loaded})
    assert bits(loaded) == bits(saved)
    strides = [
        [each.stride() for each in o.state_dict()["state"][0].values() if each.shape == (3, 2, 2, 2)]
        for o in (loaded, saved)
    ]
    assert strides[0] == strides[1]


def test_schedulers_and_the_scaler(tmp_path):
    def build():
        optimizer = trained(torch.nn.Linear(1, 1), lr=0.1)
        schedule = torch.optim.lr_scheduler
        stages = [schedule.LambdaLR(optimizer, lambda step: 0.5), schedule.MultiStepLR(optimizer, [2, 4])]
        return {
            "sequence": schedule.SequentialLR(optimizer, stages, [1]),
            "cycle": schedule.OneCycleLR(optimizer, 0.1, total_steps=9),
            "plateau": schedule.ReduceLROnPlateau(optimizer),
            "scaler": torch.amp.GradScaler("cpu"),
        }

    saved, loaded = build(), build()
    saved["cycle"].optimizer.step()
    saved["sequence"].step(), saved["cycle"].step(), saved["plateau"].step(1.0)
    saved["scaler"].set_growth_interval(7)
    save(tmp_path, saved)
    resume(tmp_path, loaded)
    assert bits(loaded) == bits(saved)


def test_a_lazy_module_and_extra_state(tmp_path):
    class Counting(torch.nn.Sequential):
        seen = torch.zeros(1)

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    saved, loaded = Counting(torch.nn.LazyLinear(2)), Counting(torch.nn.LazyLinear(2))
    saved(torch.ones(3))
    saved.seen = torch.arange(4)
    save(tmp_path, {"model": saved})
    resume(tmp_path, {"model": loaded})
    assert bits(loaded) == bits(saved)


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_a_wrapped_module_loads_without_its_wrapper(tmp_path, wrap):
    saved, loaded = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    save(tmp_path, {"model": wrap(saved)})
    resume(tmp_path, {"model": loaded})
    assert bits(loaded) == bits(saved)


def test_unsupported_values_are_refused_with_their_path(tmp_path):
    cycle = []
    cycle.append(cycle)
    refusals = [
        ({"step": 3}, r"state\['step'\] is of type int.*in a dict or list"),
        ({"name": "abc"}, r"state\['name'\] is of type str.*in a dict or list"),
        ({"pair": (1, 2)}, "cannot refill in place"),
        ({"data": torch.utils.data.DataLoader([1])}, r"state\['data'\] is a DataLoader.*ResumableLoader"),
        ({1: []}, "must be strings"),
        (torch.nn.Linear(1, 1), "must map names to objects"),
        ({"a": {"b": [0, object()]}}, r"state\['a'\]\['b'\]\[1\]: it is an object of type builtins.object"),
        ({"a": [torch.nn.Linear(1, 1)]}, r"state\['a'\]\[0\].*a name of its own"),
        ({"a": {torch.ones(1): 1}}, "keyed by a tensor"),
        ({"a": torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)}, "NestedTensor"),
        ({"a": torch.empty(1, device="meta")}, "meta"),
        ({"a": torch.nn.LazyLinear(1)}, r"state\['a'\]\['weight'\]: it is not initialised"),
        ({"a": numpy.array([None])}, "array of objects"),
        ({"a": [collections.defaultdict(lambda: 1)]}, "factory"),
        ({"a": cycle}, "contains itself"),
    ]
    with start(tmp_path) as ctx:
        for state, message in refusals:
            with pytest.raises(TypeError, match=message):
                ctx.checkpoint.save(state, 1)
        ctx.checkpoint.save({"a": [1]}, 2)
    assert saved_steps(tmp_path) == [2]


def test_plain_values_and_arrays_need_no_torch(tmp_path):
    script = """
        import sys
        sys.modules["torch"] = None
        import numpy
        from determined_lite import core

        for expected in (0, 1):
            state = {"weights": numpy.zeros(3), "progress": {}}
            with core.init(run="run", checkpoint_storage="storage") as ctx:
                assert ctx.checkpoint.resume(state) == expected
                state["weights"] += 1
                state["progress"][expected] = "done"
                ctx.checkpoint.save(state, expected + 1)
        print(state)
    """
    output = run_script(tmp_path, write_script(tmp_path / "train.py", script))
    assert "{'weights': array([2., 2., 2.]), 'progress': {0: 'done', 1: 'done'}}" in output
