"""The libraries whose arrays can be saved, with one handler each.

A stored element type names its handler: "torch.float32" for a tensor, "jax.float32" for a JAX array, and
NumPy's own "<f4" for an array. A library is imported only when its arrays are loaded.
"""

import abc
import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from determined_lite._internal.state import jax_arrays, kinds, shards, sparse
from determined_lite._internal.state.tree import Unsupported

_dtype_name = functools.cache(str)


# A Source describes one array to save: its data, an address that tied arrays share, its element type, shape
# and device (None unless torch makes the copy), and details to store with it. It is a plain tuple because a
# named tuple would slow each save.
Source = tuple[Any, int, str, Sequence[int], Any, dict[str, Any]]
# The addresses, element types, shapes and devices of many tensors.
Sources = tuple[list[int], Iterable[str], Iterable[Sequence[int]], Iterable[Any]]


class Uninitialised(Unsupported):
    """A lazy parameter, which can be saved once its module has run."""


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

    def finish(self, array: Any, details: dict[str, Any], like: Any) -> Any:
        """Turn what `empty` made, once it is filled, into the value that was saved."""
        return array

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
        if type(value) not in kinds.plain_tensor_types():
            return self._source_of_subclass(value, torch)
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise Unsupported("a nested, quantized or MKL-DNN tensor", "Store its parts as dense tensors.")
        if value.is_meta:
            raise Unsupported("a meta tensor, which has no data", "Move it to a real device.")
        address = value.data_ptr() or id(value)  # Empty tensors all have address 0.
        details = {} if value.is_cpu else describe_device(value.device)
        if value.requires_grad:
            details |= describe_training(value)
        return value, address, _dtype_name(value.dtype), value.shape, value.device, details

    def sources(self, values: Sequence[Any]) -> Sources | None:
        """Describe many ordinary tensors on the CPU, as if detached. Return None if any is of another kind.

        Reading one attribute of all of them is several times faster than calling `source` for each.
        """
        torch = sys.modules["torch"]

        def read(attribute: str) -> Iterator[Any]:
            return map(operator.attrgetter(attribute), values)

        if not kinds.plain_tensor_types().issuperset(map(type, values)) or not all(read("is_cpu")):
            return None
        dtypes = [*map(_dtype_name, read("dtype"))]
        if any(name.startswith("torch.q") for name in set(dtypes)):  # quantized
            return None
        try:
            addresses, shapes = [*map(torch.Tensor.data_ptr, values)], [*read("shape")]
        except RuntimeError:  # Sparse and MKL-DNN tensors have no address, and nested ones no shape.
            return None
        return addresses, dtypes, shapes, itertools.repeat(torch.device("cpu"))

    def _source_of_subclass(self, value: Any, torch: Any) -> Source:
        if kinds.is_dtensor(value):
            shard = shards.describe(value)
            local = self.source(shards.local(value))
            return (*local[:5], local[5] | {"shard": shard})
        if kinds.is_lazy(value):
            raise Uninitialised("not initialised", "Run the lazy module once before saving.")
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
        # An empty tensor or a scalar is often only a start value, which the script left on the CPU.
        is_placed = known and like.numel() > 0 and (like.dim() > 0 or like.requires_grad)
        device = like.device if is_placed and "device" in details else saved_device(details)
        if known and like.shape == shape and not kinds.is_dtensor(like) and not sparse.is_sparse(like):
            # Fused optimizers need their state in the parameter's memory format.
            return torch.empty_like(like, dtype=dtype, device=device)
        return torch.empty(shape, dtype=dtype, device=device)

    def finish(self, array: Any, details: dict[str, Any], like: Any) -> Any:
        if details.get("trained") == "parameter":
            return kinds.import_torch().nn.Parameter(array)
        return array.requires_grad_() if "trained" in details else array

    def copy(self, target: Any, source: Any) -> None:
        sparse.make_room(target, source)
        shards.local(target).copy_(source)

    def is_writable(self, value: Any) -> bool:
        if sparse.is_sparse(value):
            return True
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
        dtype = self.dtype_name(value)
        if not (value.dtype.kind in "biufcmMSU" or is_format_2(dtype)) or hasattr(value, "mask"):
            raise Unsupported(
                "an array of objects or records, or a masked one", "Store its parts as plain arrays or lists."
            )
        return value, id(value), dtype, value.shape, None, {}

    def dtype_name(self, value: Any) -> str:
        return kinds.numpy_dtype_name(value.dtype)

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


class JaxArrays(NumpyArrays):
    """They are copied as NumPy arrays. They cannot be changed, so a resume makes new ones."""

    noun, module, type_name = "a JAX array", "jax", "Array"

    def source(self, value: Any) -> Source:
        data, details = jax_arrays.split(value)
        return data, id(value), self.dtype_name(data), data.shape, None, details

    def dtype_name(self, value: Any) -> str:
        return f"jax.{value.dtype}"

    def dtype(self, name: str) -> Any:
        jax_arrays.import_jax()  # It registers bfloat16 and others with NumPy.
        return kinds.numpy_dtype(name.removeprefix("jax."))

    def finish(self, array: Any, details: dict[str, Any], like: Any) -> Any:
        return jax_arrays.join(array, details, like)

    def is_writable(self, value: Any) -> bool:
        return False


TORCH, NUMPY, JAX = TorchTensors(), NumpyArrays(), JaxArrays()
HANDLERS = (TORCH, NUMPY, JAX)


def interpretation(data: Any) -> object:
    """How a source's data reads the memory at its address. Arrays are tied if they agree in both."""
    if not kinds.is_tensor(data):
        return None
    return data.device, data.dtype, data.shape, data.stride(), data.is_conj(), data.is_neg()


def is_format_2(dtype: str) -> bool:
    return dtype.startswith(("jax.", kinds.ML_DTYPES))


def describe_training(tensor: Any) -> dict[str, Any]:
    """A tensor that the script trains must need gradients again, even if a resume has to make it anew."""
    if not tensor.requires_grad or not tensor.is_leaf:
        return {}
    return {"trained": "parameter" if kinds.is_instance(tensor, "torch.nn", "Parameter") else "tensor"}


def describe_device(device: Any) -> dict[str, Any]:
    """Count a GPU from the current one, because after a restart the rank may have another."""
    if device.type == "cuda":
        cuda = kinds.import_torch().cuda
        if offset := (device.index - cuda.current_device()) % cuda.device_count():
            return {"device": "cuda", "gpu": offset}
    return {"device": device.type}


def saved_device(details: dict[str, Any]) -> Any:
    """The device that `describe_device` described, or the CPU if this machine has none of that type."""
    torch, kind = kinds.import_torch(), details.get("device", "cpu")
    if not getattr(getattr(torch, kind, None), "is_available", bool)():
        return torch.device("cpu")
    if kind != "cuda":
        return torch.device(kind)
    index = torch.cuda.current_device() + details.get("gpu", 0)
    return torch.device("cuda", index % torch.cuda.device_count())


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
