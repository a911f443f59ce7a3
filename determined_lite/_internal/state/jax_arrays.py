"""Taking JAX arrays and PRNG keys to the host and back."""

import importlib
from typing import Any

from determined_lite import errors
from determined_lite._internal.state.tree import Unsupported


def import_jax() -> Any:
    try:
        return importlib.import_module("jax")
    except ImportError as error:
        raise errors.StateMismatch("The checkpoint holds JAX arrays. Install jax to load it.") from error


def is_key(value: Any) -> bool:
    jax = import_jax()
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def split(value: Any) -> tuple[Any, dict[str, Any]]:
    """Return the plain array to store, and what else `join` needs."""
    jax = import_jax()
    if isinstance(value, jax.core.Tracer):
        raise Unsupported("a traced value", "Call save() outside jit and other transformations.")
    if value.is_deleted():
        raise Unsupported("an array that was donated or deleted", "Put the step's result in the state.")
    if not value.is_fully_addressable and not value.sharding.is_fully_replicated:
        raise Unsupported("split among processes", "Gather it with multihost_utils.process_allgather().")
    if not is_key(value):
        # A weak type gives way in arithmetic, so losing it would change the types of later results.
        return value, {"weak": True} if value.weak_type else {}
    if not isinstance(algorithm := jax.random.key_impl(value), str):
        raise Unsupported("a PRNG key of a custom algorithm", "Store its jax.random.key_data().")
    return jax.random.key_data(value), {"prng": algorithm, "shape": list(value.shape)}


def check_dtype(dtype: Any) -> None:
    if import_jax().dtypes.canonicalize_dtype(dtype) != dtype:
        raise errors.StateMismatch(
            f"The checkpoint holds JAX arrays of {dtype}, which JAX would now round to 32 bits. "
            "Call jax.config.update('jax_enable_x64', True) before resume()."
        )


def join(data: Any, details: dict[str, Any], like: Any) -> Any:
    """Make a JAX array that owns the NumPy array `data`, on the devices of `like` if that chose any."""
    jax = import_jax()
    result = jax.device_put(data)
    if "prng" in details:
        result = jax.random.wrap_key_data(result, impl=details["prng"])
    elif details.get("weak") and jax.numpy.result_type(scalar := data.dtype.type(0).item()) == data.dtype:
        # full_like() is the one public function that makes a weak type, and it takes only scalars.
        weakened = jax.vmap(lambda item: jax.lax.full_like(scalar, item))
        result = weakened(result.ravel()).reshape(data.shape)
    is_placed = isinstance(like, jax.Array) and like.shape == result.shape and like.committed
    return jax.device_put(result, like.sharding) if is_placed else result
