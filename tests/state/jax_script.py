"""Checks of JAX state, in a process that has two devices and cannot import torch. It prints what passed."""

# ruff: noqa: E402
import dataclasses
import functools
import os
import sys
import tempfile
from typing import Any

sys.modules["torch"] = None
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import jax.numpy as jnp
import numpy
import optax
import pytest

from determined_lite import core, errors


def bits(values):
    def of_leaf(leaf):
        if not isinstance(leaf, jax.Array):
            return type(leaf), leaf.dtype, leaf.tobytes()
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = numpy.asarray(jax.random.key_data(leaf) if is_key else leaf)
        return jax.typeof(leaf), leaf.sharding, leaf.committed, data.tobytes()

    leaves, structure = jax.tree.flatten(values)
    return structure, [of_leaf(leaf) for leaf in leaves]


def carry(saved, live, *, warm=False):
    with tempfile.TemporaryDirectory(dir=".") as storage:
        with core.init(run="a", checkpoint_storage=storage) as ctx:
            uuid = ctx.checkpoint.save({"values": saved}, 1).uuid
        options = {"run": "b", "warm_start": uuid} if warm else {"run": "a"}
        with core.init(checkpoint_storage=storage, **options) as ctx:
            ctx.checkpoint.resume({"values": live})
    return live


def arrays_keep_their_types():
    values = {
        "types": [
            jnp.arange(3).astype(name) for name in ("bool", "int4", "bfloat16", "float8_e5m2", "complex64")
        ],
        "weak": [jnp.asarray(0.1), jnp.full((2, 3), -0.0), jnp.asarray(3), jnp.full(0, 1.0)],
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg")), jax.random.PRNGKey(3)],
        "host": [numpy.ones(2, jnp.bfloat16), numpy.ones(1, jnp.float8_e5m2), jnp.bfloat16.dtype.type(2)],
    }
    assert bits(carry(values, {})) == bits(values)
    assert bits(carry(values, jax.tree.map(lambda leaf: leaf.copy(), values))) == bits(values)


def arrays_go_to_the_devices_of_the_start_values():
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))

    def build(n):
        keys = jax.random.split(jax.random.key(n))
        return [*jax.device_put([jnp.arange(4) * n, keys], split), jax.device_put(n, jax.devices()[1])]

    assert bits(carry(build(3), build(0))) == bits(build(3))


def start_values_are_replaced_and_not_changed():
    first = {"w": jnp.zeros(2)}
    saved = {"params": {"w": jnp.ones(2)}, "average": {"w": jnp.full(2, 0.5)}, "host": jnp.ones(2)}
    live = carry(saved, {"params": first, "average": first, "host": numpy.zeros(2)})
    assert bits(live) == bits(saved) and not first["w"].any()
    assert carry([jnp.ones(2)], [jnp.zeros(2, "bfloat16")], warm=True)[0].dtype == "bfloat16"


def optax_states_keep_their_classes():
    params = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}
    optimizers = [
        optax.MultiSteps(optax.adafactor(0.1), 2),
        optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 5), momentum=0.9),
        optax.partition({"w": optax.lion(0.1), "b": optax.set_to_zero()}, {"w": "w", "b": "b"}),
        optax.apply_if_finite(optax.noisy_sgd(0.1, key=0), 2),
        optax.contrib.muon(0.1),
        optax.lbfgs(),
    ]
    saved = [each.init(params) for each in optimizers]
    assert bits(
        carry(saved, [each.init(jax.tree.map(jnp.zeros_like, params)) for each in optimizers])
    ) == bits(saved)


def an_injected_hparam_takes_its_new_value():
    def start(rate, step):
        optimizer = optax.chain(optax.clip(1), optax.inject_hyperparams(optax.adam)(rate))
        state = {"train": {"opt_state": optimizer.init(jnp.ones(2))}}
        hparams = {"lr": rate, "seed": 10**12}
        with core.init(
            run="a", checkpoint_storage="rates", hparams=hparams, allow_changed_hparams=True
        ) as ctx:
            ctx.checkpoint.resume(state)
            _, state["train"]["opt_state"] = optimizer.update(jnp.ones(2), state["train"]["opt_state"])
            ctx.checkpoint.save(state, step)
        return state["train"]["opt_state"][1]

    start(1 / 3, 1)
    injected = start(1 / 7, 2)
    assert injected.count == 2 and injected.hyperparams["learning_rate"] == jnp.float32(1 / 7)


def an_injected_setting_that_is_no_hparam_takes_its_new_value():
    def start(rate, decay, step):
        optimizer = optax.chain(
            optax.clip(1), optax.inject_hyperparams(optax.adamw)(rate, weight_decay=decay)
        )
        state = {"train": {"opt_state": optimizer.init(jnp.ones(2))}}
        with core.init(run="a", checkpoint_storage="settings") as ctx:
            ctx.checkpoint.resume(state)
            settings = state["train"]["opt_state"][1].hyperparams
            found = float(settings["learning_rate"]), float(settings["weight_decay"])
            settings["learning_rate"] /= 2
            ctx.checkpoint.save(state, step)
        return found

    assert start(1.0, 0.5, 1) == (1.0, 0.5)
    assert start(1.0, 0.25, 2) == (0.5, 0.25)
    assert start(4.0, 0.25, 3) == (1.0, 0.25)


def static_functions_come_from_the_script():
    @dataclasses.dataclass(frozen=True)
    class TrainState:
        params: Any
        optimizer: Any = dataclasses.field(metadata={"static": True})

    optimizer = optax.sgd(0.1)
    live = carry(TrainState(jnp.ones(2), optax.sgd(0.1)), TrainState(jnp.zeros(2), optimizer))
    assert live.params.all() and live.optimizer == optimizer


def what_would_go_wrong_is_refused():
    with pytest.raises(errors.StateMismatch, match=r"\[0\] has shape \(3,\)"):
        carry([jnp.ones(2)], [jnp.ones(3)])
    with jax.enable_x64():
        wide = jnp.ones(2, "float64")
    with pytest.raises(errors.StateMismatch, match="jax_enable_x64"):
        carry([wide], [])
    donated = jnp.ones(2)
    donated.delete()
    with pytest.raises(TypeError, match=r"\[0\]: it is an array that was donated"):
        carry([donated], [])
    for immutable in (jax.random.key(0), optax.adam(0.1).init(jnp.ones(1))):
        with pytest.raises(TypeError, match="cannot refill in place"):
            carry([], immutable)


def train(run, stop_at):
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(0.1, 8)))

    @functools.partial(jax.jit, donate_argnums=0)
    def update(train):
        key, batch_key = jax.random.split(train["key"])
        x = jax.random.normal(batch_key, (8, 3))
        grads = jax.grad(lambda params: jnp.mean((x @ params["w"] + params["b"] - 1) ** 2))(train["params"])
        updates, opt_state = optimizer.update(grads, train["opt_state"], train["params"])
        return {"params": optax.apply_updates(train["params"], updates), "opt_state": opt_state, "key": key}

    params = {"w": jnp.zeros(3, "bfloat16"), "b": jnp.zeros(())}
    state = {"train": {"params": params, "opt_state": optimizer.init(params), "key": jax.random.key(0)}}
    with core.init(run=run, checkpoint_storage="storage") as ctx:
        first = ctx.checkpoint.resume(state) + 1
        for step in range(first, stop_at + 1):
            state["train"] = update(state["train"])
            ctx.checkpoint.save(state, step)
    print(f"{run} from step {first}: {bits(state)}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        name, *values = argument.split(":")
        if values:
            train(name, int(values[0]))
        else:
            globals()[name]()
            print(f"passed {name}")
