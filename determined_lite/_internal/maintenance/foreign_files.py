"""Checks that another library's checkpoint file is complete, and reads its step, without loading it."""

import pathlib
import pickletools
import zipfile
import zlib
from typing import NamedTuple

_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)
_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth")
_MEMO_WRITES = ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE")
_MEMO_READS = ("GET", "BINGET", "LONG_BINGET")
_FILLS = ("SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS", "BUILD")
_MARK = object()


class Incomplete(ValueError):
    """The file is incomplete. The message continues a sentence that begins with the file's name."""


class Outline(NamedTuple):
    step: int | None
    epoch: int
    has_optimizer: bool


def outline(path: pathlib.Path) -> Outline:
    """Read the top-level dict of a `torch.save` archive, without reading any tensor."""
    try:
        if not path.stat().st_size:
            raise Incomplete("is empty")
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
            top = _top_level(archive.read(names[0])) if names else {}
    except Incomplete:
        raise
    except (*_ZIP_ERRORS, IndexError, KeyError):
        raise Incomplete("is cut short, or is not an archive from torch.save") from None
    except OSError as error:
        raise Incomplete(f"cannot be read ({error.strerror})") from None
    step, epoch = (top.get(name) for name in ("global_step", "epoch"))
    return Outline(
        step if type(step) is int and step >= 0 else None,
        epoch if type(epoch) is int else 0,
        "optimizer_states" in top,
    )


def check_whole(path: pathlib.Path) -> None:
    """Raise `Incomplete` if the file's own format shows damage. A file of unknown format passes."""
    with path.open("rb") as file:
        start = file.read(8)
    if not start and path.suffix in (*_TORCH_SUFFIXES, ".safetensors", ".bin"):
        raise Incomplete("is empty")
    if path.suffix == ".safetensors":
        _check_safetensors(path)
    elif start.startswith(_ZIP_START):
        _check_archive(path)
    elif path.suffix == ".ckpt" and start.startswith(_PICKLE_START):
        raise Incomplete("is a bare pickle, which cannot be checked (write it again with torch.save)")
    elif path.suffix in _TORCH_SUFFIXES and not start.strip(b"\0"):
        raise Incomplete("begins with zeros")


def _check_archive(path: pathlib.Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.CRC:  # torch can be configured to write no checksums.
                    with archive.open(member) as content:
                        while content.read(1 << 22):
                            pass
    except _ZIP_ERRORS:
        raise Incomplete("is cut short or damaged") from None


def _check_safetensors(path: pathlib.Path) -> None:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError:
        raise Incomplete("is cut short or damaged") from None


def _top_level(pickled: bytes) -> dict[object, object]:
    """Follow the pickle's stack, keeping only literals and plain dicts. Nothing is imported or called."""
    stack: list[object] = []
    memo: dict[object, object] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name == "STOP":
            break
        if opcode.name in _MEMO_WRITES:
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name in _MEMO_READS:
            stack.append(memo[argument])
        elif opcode.name == "MARK":
            stack.append(_MARK)
        else:
            _apply(opcode, argument, stack)
    return stack[-1] if isinstance(stack[-1], dict) else {}


def _apply(opcode: pickletools.OpcodeInfo, argument: object, stack: list[object]) -> None:
    taken: list[object] = []
    count = len(opcode.stack_before)
    if pickletools.markobject in opcode.stack_before:
        count = opcode.stack_before.index(pickletools.markobject)
        while (item := stack.pop()) is not _MARK:
            taken.append(item)
    taken += [stack.pop() for _ in range(count)]
    taken.reverse()
    if opcode.name in _FILLS:
        target, *items = taken
        if opcode.name.startswith("SETITEM") and isinstance(target, dict):
            pairs = zip(items[::2], items[1::2], strict=True)
            target.update((key, value) for key, value in pairs if isinstance(key, str))
        stack.append(target)
    elif opcode.name in ("EMPTY_DICT", "REDUCE"):  # An OrderedDict is made by a call, and then filled.
        stack.append({})
    else:
        stack += [None if taken else argument] * len(opcode.stack_after)
