"""Common ways to train, each stopped and resumed."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from determined_lite import errors
from tests.state.support import bits, resume, save, start

STEPS = 6


def network(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 4), nn.Linear(4, 4)).to(dtype)
    model[3].weight = model[2].weight
    return model


def loss_of(model):
    return model(torch.randn(8, 4, dtype=next(model.parameters()).dtype)).square().mean()


def descend(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        return loss

    return optimizer.step(closure)


def assert_resumes_exactly(storage, build):
    """`build` returns a state, and a function that takes one step."""

    def train(run, stop):
        state, take_step = build()
        with start(storage, run) as ctx:
            for _ in range(ctx.checkpoint.resume(state), stop):
                take_step()
            if stop < STEPS:
                ctx.checkpoint.save(state, stop)
        return bits(state)

    train("stopped", 1), train("stopped", 4)
    assert train("stopped", STEPS) == train("whole", STEPS)


OPTIMIZERS = [
    *(
        (name, {})
        for name in ("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "Rprop")
    ),
    ("AdamW", {"fused": True}),
    ("Adam", {"amsgrad": True, "foreach": True}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
    ("SGD", {"momentum": 0.9}),
    ("LBFGS", {"lr": 0.01, "max_iter": 2}),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_every_optimizer(tmp_path, dtype):
    def build():
        models = {name: network(dtype) for name, _ in OPTIMIZERS}
        optimizers = {
            f"{name} state": getattr(torch.optim, name)(models[name].parameters(), **options)
            for name, options in OPTIMIZERS
        }
        return models | optimizers, lambda: list(map(descend, models.values(), optimizers.values()))

    assert_resumes_exactly(tmp_path, build)


def warm_up_and_decay(optimizer):
    return [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 5)]


SCHEDULERS = [
    lambda optimizer: lr_scheduler.SequentialLR(optimizer, warm_up_and_decay(optimizer), [3]),
    lambda optimizer: lr_scheduler.ChainedScheduler(warm_up_and_decay(optimizer)),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    lambda optimizer: lr_scheduler.MultiplicativeLR(optimizer, lambda step: 0.9),
    lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS + 1),
    lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2, mode="triangular2"),
    lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2),
    lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
    lambda optimizer: swa_utils.SWALR(optimizer, 0.001, anneal_epochs=5),
]


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_every_scheduler(tmp_path, rate):
    def build():
        models = [network() for _ in SCHEDULERS]
        optimizers = [torch.optim.Adam(model.parameters(), lr=rate(0.05)) for model in models]
        schedulers = [make(optimizer) for make, optimizer in zip(SCHEDULERS, optimizers, strict=True)]

        def take_step():
            for model, optimizer, scheduler in zip(models, optimizers, schedulers, strict=True):
                descend(model, optimizer)
                scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))

        return {str(n): part for n, part in enumerate([*schedulers, *optimizers, *models])}, take_step

    assert_resumes_exactly(tmp_path, build)


def test_mixed_precision_with_accumulation_a_frozen_layer_and_an_average(tmp_path, caplog):
    def build():
        model = network()
        model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters())
        # The first steps overflow, and are skipped.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, growth_interval=2, backoff_factor=0.125)
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

        def take_step():
            optimizer.zero_grad()
            for _ in range(2):
                with torch.autocast("cpu", torch.float16):
                    loss = loss_of(model)
                scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), average.update_parameters(model)

        return {"model": model, "optimizer": optimizer, "scaler": scaler, "average": average}, take_step

    assert_resumes_exactly(tmp_path, build)
    assert not caplog.messages


@pytest.mark.parametrize("order", [1, -1])
def test_copies_that_begin_as_the_models_own_tensors_do_not_overwrite_it(tmp_path, order):
    def build():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        average = {name: parameter.detach() for name, parameter in model.named_parameters()}
        best = {"weights": model.state_dict(), "saved": False}

        def take_step():
            if not best["saved"]:
                best.update(weights=copy.deepcopy(model.state_dict()), saved=True)
            descend(model, optimizer)
            for name, parameter in model.named_parameters():
                average[name] = 0.9 * average[name] + 0.1 * parameter.detach()

        return dict([("model", model), ("average", average), ("best", best)][::order]), take_step

    assert_resumes_exactly(tmp_path, build)


def test_weights_that_are_tied_now_and_were_not_are_refused(tmp_path):
    untied, tied = network(), network()
    untied[3].weight = nn.Parameter(torch.ones(4, 4))
    save(tmp_path, {"model": untied})
    with pytest.raises(errors.StateMismatch, match=r"\['3.weight'\] shares its memory with .*\['2.weight'\]"):
        resume(tmp_path, {"model": tied})
    assert bits(tied) == bits(network())


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_whose_buffers_grow(tmp_path):
    def build():
        model = network()
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        torch.ao.quantization.prepare_qat(model, inplace=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return {"model": model, "optimizer": optimizer}, lambda: descend(model, optimizer)

    assert_resumes_exactly(tmp_path, build)
