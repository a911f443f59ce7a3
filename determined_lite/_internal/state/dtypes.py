"""Element types by name: "torch.float32" for a tensor, and NumPy's own "<f4" for an array."""

import functools
from typing import Any

from determined_lite import errors
from determined_lite._internal.util.extras import missing_extra

_SAFETENSORS_CODES = {
    name: code
    for code, *names in [
        ("BOOL", "torch.bool", "|b1"),
        ("U8", "torch.uint8", "|u1"),
        ("I8", "torch.int8", "|i1"),
        ("U16", "torch.uint16", "<u2"),
        ("I16", "torch.int16", "<i2"),
        ("U32", "torch.uint32", "<u4"),
        ("I32", "torch.int32", "<i4"),
        ("U64", "torch.uint64", "<u8"),
        ("I64", "torch.int64", "<i8"),
        ("F8_E4M3", "torch.float8_e4m3fn"),
        ("F8_E5M2", "torch.float8_e5m2"),
        ("BF16", "torch.bfloat16"),
        ("F16", "torch.float16", "<f2"),
        ("F32", "torch.float32", "<f4"),
        ("F64", "torch.float64", "<f8"),
    ]
    for name in names
}


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise missing_extra("Loading torch tensors", "torch") from error
    return torch


def is_torch(name: str) -> bool:
    return name.startswith("torch.")


def safetensors_code(name: str) -> str | None:
    """None for a type that some supported release of safetensors does not know."""
    return _SAFETENSORS_CODES.get(name)


@functools.cache
def for_torch(name: str) -> Any:
    torch = import_torch()
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise errors.StateMismatch(f"The checkpoint holds {name} values, which need a newer torch.")
    return dtype


@functools.cache
def for_numpy(name: str) -> Any:
    import numpy

    dtype = numpy.dtype(name)
    if dtype.hasobject:
        raise ValueError("a file cannot hold Python objects")
    return dtype


@functools.cache
def item_size(name: str) -> int:
    return int((for_torch(name) if is_torch(name) else for_numpy(name)).itemsize)


def alignment(name: str) -> int:
    """The largest power of two that divides the item size."""
    return item_size(name) & -item_size(name)


def view(memory: Any, offset: int, name: str, shape: tuple[int, ...], size: int) -> Any:
    """A tensor or array that shares `size` bytes of writable `memory`."""
    if not is_torch(name):
        import numpy

        return numpy.ndarray(shape, for_numpy(name), memory, offset)
    torch, dtype = import_torch(), for_torch(name)
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize, offset=offset).view(shape)
