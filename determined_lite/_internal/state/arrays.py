"""The libraries whose arrays can be saved, with one handler each.

A stored element type names its handler: "torch.float32" for a tensor, and NumPy's own "<f4" for an array.
A library is imported only when its arrays are loaded.
"""

import abc
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

from determined_lite._internal.state import kinds, shards
from determined_lite._internal.state.tree import Unsupported

_dtype_name = functools.cache(str)


# A Source describes one array to save: its data, a key that is equal for tied arrays, its element type, shape
# and device (None unless torch makes the copy), and details to store with it. It is a plain tuple because a
# named tuple would slow each save.
Source = tuple[Any, object, str, Sequence[int], Any, dict[str, Any]]


class ArrayHandler(abc.ABC):
    noun: str
    module: str
    type_name: str

    @abc.abstractmethod
    def source(self, value: Any) -> Source:
        """Raises `Unsupported` for a value that cannot be saved."""

    @abc.abstractmethod
    def dtype_name(self, value: Any) -> str: ...

    @abc.abstractmethod
    def dtype(self, name: str) -> Any: ...

    @abc.abstractmethod
    def view(self, memory: Any, offset: int, name: str, shape: tuple[int, ...], size: int) -> Any:
        """An array that shares `size` bytes of writable `memory`."""

    @abc.abstractmethod
    def empty(self, name: str, shape: tuple[int, ...], details: dict[str, Any], like: Any) -> Any:
        """Make a new array. If `like` is an array, use its device and memory format."""

    @abc.abstractmethod
    def copy(self, target: Any, source: Any) -> None: ...

    @abc.abstractmethod
    def is_writable(self, value: Any) -> bool: ...

    def memory(self, value: Any) -> object:
        """Return a key that is equal for arrays that share their memory."""
        return id(value)

    def has_elements(self, value: Any) -> bool:
        return bool(math.prod(value.shape))


class TorchTensors(ArrayHandler):
    noun, module, type_name = "a tensor", "torch", "Tensor"

    def source(self, value: Any) -> Source:
        torch = sys.modules["torch"]
        if (kind := type(value)) is not torch.Tensor and kind is not torch.nn.Parameter:
            return self._source_of_subclass(value, torch)
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise Unsupported("a sparse, nested or quantized tensor", "Store its parts as dense tensors.")
        if value.is_meta:
            raise Unsupported("a meta tensor, which has no data", "Move it to a real device.")
        dtype, shape, device = _dtype_name(value.dtype), value.shape, value.device
        address = value.data_ptr() or id(value)  # Empty tensors all have address 0.
        memory = (address, device, dtype, shape, value.stride(), value.is_conj(), value.is_neg())
        return value, memory, dtype, shape, device, {} if value.is_cpu else {"device": device.type}

    def _source_of_subclass(self, value: Any, torch: Any) -> Source:
        if kinds.is_dtensor(value):
            shard = shards.describe(value)
            local = self.source(shards.local(value))
            return (*local[:5], local[5] | {"shard": shard})
        if kinds.is_lazy(value):
            raise Unsupported("not initialised", "Run the lazy module once before saving.")
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Unsupported(f"a {type(value).__name__}", "Convert it to a plain tensor.")
        return self.source(value.as_subclass(torch.Tensor))

    def dtype_name(self, value: Any) -> str:
        return str(value.dtype)

    def dtype(self, name: str) -> Any:
        return kinds.torch_dtype(name)

    def view(self, memory: Any, offset: int, name: str, shape: tuple[int, ...], size: int) -> Any:
        torch, dtype = kinds.import_torch(), self.dtype(name)
        if not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize, offset=offset).view(shape)

    def empty(self, name: str, shape: tuple[int, ...], details: dict[str, Any], like: Any) -> Any:
        torch, dtype = kinds.import_torch(), self.dtype(name)
        known = kinds.is_tensor(like) and not like.is_meta and not kinds.is_lazy(like)
        device = details.get("device", "cpu")
        if device != "cpu" and known:
            device = like.device
        elif device != "cpu" and not getattr(getattr(torch, device, None), "is_available", bool)():
            device = "cpu"
        if known and like.shape == shape and not kinds.is_dtensor(like):
            # Fused optimizers need their state in the parameter's memory format.
            return torch.empty_like(like, dtype=dtype, device=device)
        return torch.empty(shape, dtype=dtype, device=device)

    def copy(self, target: Any, source: Any) -> None:
        shards.local(target).copy_(source)

    def is_writable(self, value: Any) -> bool:
        sizes = zip(value.stride(), value.shape, strict=True)
        is_expanded = value.numel() and any(stride == 0 and size > 1 for stride, size in sizes)
        return not (is_expanded or value.is_meta or value.is_inference())

    def memory(self, value: Any) -> object:
        local = shards.local(value)
        try:
            return local.data_ptr() or id(value), local.device, local.dtype, local.shape, local.stride()
        except RuntimeError:  # A sparse tensor or a wrapper has no memory of its own.
            return id(value)

    def has_elements(self, value: Any) -> bool:
        return not kinds.is_lazy(value) and value.numel() > 0


class NumpyArrays(ArrayHandler):
    noun, module, type_name = "an array", "numpy", "ndarray"

    def source(self, value: Any) -> Source:
        if value.dtype.kind not in "biufcmMSU" or hasattr(value, "mask"):
            raise Unsupported(
                "an array of objects or records, or a masked one", "Store its parts as plain arrays or lists."
            )
        return value, id(value), value.dtype.str, value.shape, None, {}

    def dtype_name(self, value: Any) -> str:
        return str(value.dtype.str)

    def dtype(self, name: str) -> Any:
        return kinds.numpy_dtype(name)

    def view(self, memory: Any, offset: int, name: str, shape: tuple[int, ...], size: int) -> Any:
        import numpy

        return numpy.ndarray(shape, self.dtype(name), memory, offset)

    def empty(self, name: str, shape: tuple[int, ...], details: dict[str, Any], like: Any) -> Any:
        import numpy

        return numpy.empty(shape, self.dtype(name))

    def copy(self, target: Any, source: Any) -> None:
        target[...] = source

    def is_writable(self, value: Any) -> bool:
        return bool(value.flags.writeable)


TORCH, NUMPY = TorchTensors(), NumpyArrays()
HANDLERS = (TORCH, NUMPY)


def types() -> tuple[type, ...]:
    """The array classes of the libraries that this process has imported."""
    found = (getattr(sys.modules.get(handler.module), handler.type_name, None) for handler in HANDLERS)
    return tuple(filter(None, found))


def for_value(value: object) -> ArrayHandler | None:
    for handler in HANDLERS:
        if kinds.is_instance(value, handler.module, handler.type_name):
            return handler
    return None


@functools.cache
def for_dtype(name: str) -> ArrayHandler:
    return next((handler for handler in HANDLERS if name.startswith(f"{handler.module}.")), NUMPY)


def has_elements(value: object) -> bool:
    """True for an array whose shape a saved one must match. Empty and lazy ones usually grow."""
    return (handler := for_value(value)) is not None and handler.has_elements(value)


@functools.cache
def item_size(name: str) -> int:
    return int(for_dtype(name).dtype(name).itemsize)


def alignment(name: str) -> int:
    """The largest power of two that divides the item size."""
    return item_size(name) & -item_size(name)


def view(memory: Any, offset: int, name: str, shape: tuple[int, ...], size: int) -> Any:
    return for_dtype(name).view(memory, offset, name, shape, size)
