"""The state of random generators, as plain values."""

import contextlib
import random
import sys
from typing import Any

from determined_lite import errors

_OFFSET = slice(-8, None)  # A GPU's state ends with the count of what has been drawn from its seed.


def capture() -> dict[str, Any]:
    """The global generators of the libraries that this process has imported."""
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = plain(numpy.random.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        states["torch"] = _to_bytes(torch.get_rng_state())
        if torch.cuda.is_initialized():
            # The current GPU comes first: after a restart the rank may have another.
            states["cuda_device"] = current = torch.cuda.current_device()
            gpus = _gpus(current, torch.cuda.device_count())
            states["cuda"] = [_to_bytes(torch.cuda.get_rng_state(gpu)) for gpu in gpus]
        if torch.backends.mps.is_available():
            states["mps"] = _to_bytes(torch.mps.get_rng_state())
    return states


def check(states: dict[str, Any]) -> None:
    """Try the states on spare generators, so that a bad one is found before anything is changed."""
    random.Random(0).setstate(states["python"])
    if "torch" in states and (torch := sys.modules.get("torch")):
        try:
            torch.Generator().set_state(_from_bytes(states["torch"]))
        except RuntimeError as error:
            raise ValueError(f"torch refuses the state of its generator: {error}") from error
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        saved, live = (state["bit_generator"] for state in (states["numpy"], numpy.random.get_state(False)))
        if saved != live:
            raise errors.StateMismatch(
                f"NumPy's global generator is {live}, and the checkpoint holds the state of {saved}. "
                "Call numpy.random.set_bit_generator() as the saving script did."
            )
        if live == "MT19937":  # the default
            numpy.random.RandomState(0).set_state(states["numpy"])


def restore(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    # A library that is not installed here has no generator to continue.
    if "numpy" in states:
        with contextlib.suppress(ModuleNotFoundError):
            import numpy

            numpy.random.set_state(states["numpy"])
    if "torch" in states:
        with contextlib.suppress(ModuleNotFoundError):
            import torch

            torch.set_rng_state(_from_bytes(states["torch"]))
            if "cuda" in states and torch.cuda.is_available():
                current, count = torch.cuda.current_device(), torch.cuda.device_count()
                for gpu, state in by_gpu(states["cuda"], states.get("cuda_device"), current, count).items():
                    torch.cuda.set_rng_state(_from_bytes(state), gpu)
            if "mps" in states and torch.backends.mps.is_available():
                torch.mps.set_rng_state(_from_bytes(states["mps"]))


def by_gpu(states: list[bytes], saved: int | None, current: int, count: int) -> dict[int, bytes]:
    """Give each GPU its state. `saved` was the current GPU at the save, and its state is the first."""
    if not saved or current != 0 or saved >= count:
        return dict(zip(_gpus(current, count), states, strict=False))
    # GPU 0 is also current in a process that has yet to call set_device(), so either may be this rank's.
    found = dict(zip(_gpus(saved, count), states, strict=False))
    is_used = any(found.get(0, b"")[_OFFSET])
    return found if is_used else found | {0: states[0]}


def follow_rnn_dropout(model: Any) -> list[Any]:
    """Make cuDNN's dropout in recurrent layers follow the GPU's generator. Returns the hooks' handles.

    cuDNN has a generator of its own that cannot be read. torch seeds it from the GPU's generator each time
    that one is set. Seeding takes time, so it is done only for scripts that ask for deterministic kernels.
    """
    torch = sys.modules["torch"]
    if not torch.backends.cudnn.deterministic and not torch.are_deterministic_algorithms_enabled():
        return []
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.RNNBase) and layer.dropout]
    if not layers or not torch.cuda.is_available():
        return []
    return [layer.register_forward_pre_hook(_reseed_cudnn) for layer in layers]


def _reseed_cudnn(layer: Any, _: Any) -> None:
    cuda, device = sys.modules["torch"].cuda, next(layer.parameters()).device
    if layer.training and device.type == "cuda" and not cuda.is_current_stream_capturing():
        cuda.set_rng_state(cuda.get_rng_state(device), device)


class Adapter:
    """Gives a random generator `state_dict` and `load_state_dict` methods."""

    def __init__(self, get: Any, put: Any) -> None:
        self.state_dict, self.load_state_dict = get, put


def adapt(value: Any) -> Adapter | None:
    if isinstance(value, random.Random):
        return Adapter(value.getstate, value.setstate)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return Adapter(value.get_state, value.set_state)
    if module := sys.modules.get("numpy.random"):
        if isinstance(value, module.RandomState):
            return Adapter(lambda: value.get_state(legacy=False), value.set_state)
        if isinstance(value, module.Generator):
            bits = value.bit_generator
            return Adapter(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def _gpus(current: int, count: int) -> list[int]:
    return [current, *(gpu for gpu in range(count) if gpu != current)]


def _to_bytes(tensor: Any) -> bytes:
    return bytes(tensor.tolist())


def _from_bytes(data: bytes) -> Any:
    import torch

    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def plain(value: Any) -> Any:
    """A generator's state with lists in the place of arrays."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
