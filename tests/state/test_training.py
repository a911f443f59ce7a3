"""What `state_dict()` leaves out or matches by position."""

import json

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from determined_lite import errors
from determined_lite._internal.state import generators
from determined_lite._internal.state.training import first_format
from tests.state.support import bits, resume, save, start

STEPS = 6


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.BatchNorm1d(4), nn.Linear(4, 4))


def backward(model):
    model(torch.randn(8, 4, dtype=next(model.parameters()).dtype)).square().mean().backward()


def descend(model, optimizer):
    optimizer.zero_grad()
    backward(model)
    optimizer.step()


def train(storage, build, stop, run):
    """`build` returns a state, and a function that takes the step with a given number."""
    state, take_step = build()
    with start(storage, run) as ctx:
        for step in range(ctx.checkpoint.resume(state), stop):
            take_step(step)
        uuid = ctx.checkpoint.save(state, stop).uuid
    return state, json.loads((storage / uuid / "rank-0.json").read_text())["entries"]


def assert_exact(storage, build, stops=range(1, STEPS)):
    saved = [train(storage, build, stop, "stopped")[1] for stop in stops]
    (resumed, _), (whole, _) = (train(storage, build, STEPS, run) for run in ("stopped", "whole"))
    assert bits(resumed) == bits(whole)
    return saved


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clear_first", [True, False])
def test_gradients_are_saved_only_in_the_middle_of_an_accumulation(tmp_path, clear_first, set_to_none):
    def build():
        model = network().bfloat16()
        if hasattr(torch.Tensor, "grad_dtype"):
            model[0].weight.grad_dtype = model[0].bias.grad_dtype = torch.float32
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.5)

        def take_step(step):
            if clear_first and step % 2 == 0:
                optimizer.zero_grad(set_to_none)
            backward(model if step < 4 else model[:1])
            if step % 2:
                optimizer.step()
                if not clear_first:
                    optimizer.zero_grad(set_to_none)

        return {"model": model, "optimizer": optimizer}, take_step

    saved = assert_exact(tmp_path, build)
    assert ["extra" in entries["optimizer"] for entries in saved] == [True, False, True, False, True]


@pytest.mark.parametrize("clear_first", [True, False])
@pytest.mark.parametrize("as_tensors", [True, False])
def test_hand_written_sgd_in_the_middle_of_an_accumulation(tmp_path, clear_first, as_tensors):
    def build():
        model = network()[::3]
        model.register_parameter("unused", nn.Parameter(torch.ones(1)))

        def take_step(step):
            if clear_first and step % 2 == 0:
                model.zero_grad()
            backward(model)
            if step % 2:
                for parameter in model.parameters():
                    if parameter.grad is not None:
                        parameter.detach().sub_(parameter.grad, alpha=0.1)
                if not clear_first:
                    model.zero_grad(set_to_none=False)

        return {"model": dict(model.named_parameters()) if as_tensors else model}, take_step

    saved = assert_exact(tmp_path, build, stops=[1, 1, 2, 3, 4])
    assert ["gradients" in entries["model"] for entries in saved] == [True, True, False, True, False]


def test_layers_outside_the_optimizer_keep_their_gradients_only_until_its_step(tmp_path):
    def build():
        optimizer = torch.optim.SGD((model := network())[3].parameters(), lr=0.1)

        def take_step(step):
            if step % 2 == 0:
                model.zero_grad()
            backward(model)
            if step % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()

        return {"model": model, "optimizer": optimizer}, take_step

    saved = assert_exact(tmp_path, build, stops=[1, 2, 3])
    assert ["gradients" in entries["model"] for entries in saved] == [True, False, True]


def test_a_script_that_never_clears_its_gradients(tmp_path):
    def build():
        optimizer = torch.optim.Adam((model := network()).parameters())
        return {"model": model, "optimizer": optimizer}, lambda _: (backward(model), optimizer.step())

    assert_exact(tmp_path, build, stops=[2, 3, 5])


def test_layers_that_training_unfreezes_or_puts_in_eval_mode(tmp_path):
    def build():
        model = network()
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[2:].parameters())

        def take_step(step):
            descend(model, optimizer)
            if step == 1:
                optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters()), "lr": 0.5})
            if step == 2:
                model[2].eval().requires_grad_(False)

        return {"model": model, "optimizer": optimizer}, take_step

    assert_exact(tmp_path, build)


def test_a_save_after_a_validation_resumes_in_train_mode_without_an_optimizer_in_the_state(tmp_path):
    with start(tmp_path) as ctx:
        ctx.checkpoint.resume(state := {"model": network()})
        state["model"].eval()
        ctx.checkpoint.save(state, 1)
    resume(tmp_path, {"model": (model := network())})
    assert all(layer.training for layer in model.modules())


class Trainer:
    """It accumulates two batches, anneals its dropout, and freezes a layer in its third step."""

    def __init__(self):
        self.model = network().append(Memory())
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def take_step(self, step):
        if step % 2 == 0:
            self.optimizer.zero_grad()
        backward(self.model)
        if step % 2:
            self.optimizer.step()
        self.model[1].p *= 0.8
        if step == 2:
            self.model[2].eval().requires_grad_(False)

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def test_a_model_and_an_optimizer_inside_an_object_of_the_script(tmp_path):
    saved = assert_exact(tmp_path, lambda: ({"trainer": (trainer := Trainer())}, trainer.take_step))
    has_gradients = ["'optimizer'" in repr(entries["trainer"]["extra"]) for entries in saved]
    assert has_gradients == [True, False, True, False, True]


def test_a_rate_that_training_annealed_resumes_unless_the_script_builds_another(tmp_path):
    def build():
        layer = nn.Dropout(0.5)
        return {"layer": layer}, lambda _: setattr(layer, "p", layer.p / 2)

    train(tmp_path, build, 2, "run")
    for built, expected in ((0.5, 0.125), (0.3, 0.3)):
        resume(tmp_path, {"layer": (layer := nn.Dropout(built))})
        assert layer.p == expected


class Memory(nn.Module):
    """It changes one buffer in place, and replaces another that began as a second name of a third."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.place = 0
        self.register_buffer("queue", torch.zeros(4, 4), persistent=False)
        self.register_buffer("scale", torch.tensor(scale), persistent=False)
        self.register_buffer("mean", self.scale, persistent=False)

    def forward(self, rows):
        self.queue.data[self.place % 4], self.place = rows.detach()[0], self.place + 1
        self.mean = (self.mean + rows.detach().mean()) / 2
        return rows * self.scale + self.queue.sum(0) - self.mean


def test_buffers_that_are_not_persistent_resume_if_training_changed_them(tmp_path):
    def build():
        optimizer = torch.optim.Adam((model := network().append(Memory())).parameters())
        return {"model": model, "optimizer": optimizer}, lambda _: descend(model, optimizer)

    assert_exact(tmp_path, build)
    model = network().append(Memory(scale=3.0))
    resume(tmp_path, {"model": model, "optimizer": None}, run="stopped")
    assert (model[-1].scale, model[-1].place) == (3.0, STEPS)


def test_buffers_that_training_leaves_alone_are_not_stored(tmp_path):
    def build():
        model = nn.Sequential(Memory(scale=0.1))
        return {"model": model}, lambda _: model.bfloat16()

    assert "extra" not in train(tmp_path, build, 1, "run")[1]["model"]


def test_a_save_between_validation_and_train_resumes_in_train_mode(tmp_path):
    model = network()
    with start(tmp_path) as ctx:
        ctx.checkpoint.resume(state := {"model": model, "optimizer": torch.optim.Adam(model.parameters())})
        model[2].eval()
        descend(*state.values())
        model.eval()
        ctx.checkpoint.save(state, 1)
    resume(tmp_path, {"model": (model := network()), "optimizer": None})
    assert [layer.training for layer in model] == [True, True, False, True]


def test_what_a_later_start_freezes_stays_frozen(tmp_path):
    train(tmp_path, lambda: ({"model": network()}, lambda _: None), 1, "run")
    resume(tmp_path, {"model": (model := network().eval().requires_grad_(False))})
    assert not model.training and not model[0].weight.requires_grad


@pytest.mark.parametrize("in_state", [True, False])
def test_optimizer_state_follows_the_parameters_names(tmp_path, in_state):
    def trained(order):
        torch.manual_seed(0)
        model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in "abc"})
        groups = [{"params": [(name, model[name].weight) for name in group]} for group in order]
        state = {"optimizer": (optimizer := torch.optim.Adam(groups)), "model": model if in_state else None}
        for scale, layer in enumerate(model.values()):
            layer.weight.grad = torch.full((4, 4), 1.0 + scale)
        return state, lambda: bits([optimizer.state[layer.weight] for layer in model.values()])

    (first, moments), (second, loaded) = trained(["ab", "c"]), trained(["c", "ba"])
    first["optimizer"].step()
    save(tmp_path, first)
    resume(tmp_path, second)
    assert loaded() == moments()
    assert second["optimizer"].param_groups[1]["param_names"] == ["b", "a"]


def test_an_optimizer_of_other_parameters_is_refused(tmp_path):
    model = network()
    save(tmp_path, {"model": model, "optimizer": torch.optim.Adam(model[0].parameters())})
    with pytest.raises(errors.StateMismatch, match=r"does not train 'model\.0\.bias'"):
        resume(tmp_path, {"model": model, "optimizer": torch.optim.Adam(model[3].parameters())})


def test_wrappers_are_looked_through_at_any_depth(tmp_path):
    def build(*wrappers):
        layers = [wrap(network()) for wrap in wrappers]
        model = nn.ModuleDict({"module": layers[0], "inner": nn.Sequential(layers[1])})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def compiled(module):
        return torch.compile(checkpoint_wrapper(nn.DataParallel(module)), backend="eager")

    plain = build(lambda module: module, lambda module: module)
    plain["model"]["inner"](torch.randn(8, 4))
    save(tmp_path, plain)
    for wrappers in [(compiled, nn.DataParallel), (nn.DataParallel, compiled), (lambda module: module,) * 2]:
        with start(tmp_path) as ctx:
            ctx.checkpoint.save(state := build(*wrappers), ctx.checkpoint.resume(state) + 1)
        assert bits([*state["model"].buffers()]) == bits([*plain["model"].buffers()])


@pytest.mark.slow
def test_the_running_values_of_torchmetrics(tmp_path):
    torchmetrics = pytest.importorskip("torchmetrics")

    def results(run, stop):
        scores = [
            kind(task="binary") for kind in (torchmetrics.Precision, torchmetrics.Recall, torchmetrics.AUROC)
        ]
        state = {"loss": torchmetrics.MeanMetric(), "scores": torchmetrics.MetricCollection(scores)}
        torch.manual_seed(0)
        with start(tmp_path, run) as ctx:
            for _ in range(ctx.checkpoint.resume(state), stop):
                state["loss"].update(torch.rand(3))
                state["scores"].update(torch.rand(16), torch.rand(16) > 0.5)
            ctx.checkpoint.save(state, stop)
        return bits([metric.compute() for metric in state.values()])

    assert results("stopped", 3) == results("stopped", 3)
    assert results("stopped", STEPS) == results("whole", STEPS)


def test_a_checkpoint_without_gradients_or_modes_warns_if_they_mattered(tmp_path, caplog):
    optimizer = torch.optim.Adam((model := network()).parameters())
    first_format.warn_of_losses("optimizer", optimizer, {"frozen": [1], "gradient": 0}, is_alone=True)
    backward(model)
    assert "1 parameter(s)" in caplog.text and "the next update lacks them" in caplog.text


def test_a_ranks_gpu_gets_its_generator_whenever_the_script_chooses_it():
    own, unused, used = (
        seed * 8 + bytes([drawn] + [0] * 7) for seed, drawn in ((b"a", 4), (b"b", 0), (b"c", 4))
    )
    assert generators.by_gpu([own, unused, unused], 2, 1, 3) == {1: own, 0: unused, 2: unused}
    assert generators.by_gpu([own, unused, unused], 2, 0, 3) == {2: own, 0: own, 1: unused}
    assert generators.by_gpu([own, used], 1, 0, 2) == {1: own, 0: used}
    assert generators.by_gpu([own, unused], 1, 0, 1) == {0: own}
