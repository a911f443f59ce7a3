"""Tells from a thread's stack whether it is working or stuck, for code that makes no call of the library."""

import _thread
import dis
import functools
import signal
import time
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

_OURS = "determined_lite._internal."
# The innermost frame from one of these two groups of modules says what a thread is waiting for.
_STORAGE = tuple(
    _OURS + name
    for name in ("storage", "record", "checkpoint", "backends", "tensorboard", "state.writer", "state.reader")
)
_NOT_STORAGE = tuple(
    _OURS + name for name in ("ranks", "state", "checkpoint.async_save", "backends.rank_reports")
)
_MORE_EXACT_FIRST = sorted((*_STORAGE, *_NOT_STORAGE), key=len, reverse=True)

# These can block for long, as when they wait for a compiler's process.
_SLOW_WORK = (
    "jax._src.compiler",
    "safetensors",
    "torch._dynamo.convert_frame",
    "torch._inductor.async_compile",
    "torch._inductor.compile_fx",
    "torch.serialization",
    "torch.utils.cpp_extension",
    "triton.compiler",
    "triton.runtime.autotuner",
)
# Each new call into one of these is another batch, whatever kind of loop makes it.
_BATCH_CALLS = {
    ("torch.nn.modules.module", "_call_impl"),
    ("torch.utils.data.dataloader", "__next__"),
    ("determined_lite.data._loader", "__next__"),
    ("determined_lite.data._stream", "__next__"),
}
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")
_ENDLESS_ITERATORS = {"count", "cycle"}


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """The outermost frame comes first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def waits_for_storage(stack: list[FrameType]) -> bool:
    for name in map(module_of, reversed(stack)):
        if package := next(filter(name.startswith, _MORE_EXACT_FIRST), None):
            return package in _STORAGE
    return False


def does_slow_work(stack: Iterable[FrameType]) -> bool:
    return any(module_of(frame).startswith(_SLOW_WORK) for frame in stack)


class InterpreterProbe:
    """Finds out whether the main thread still runs Python code, which its stack alone does not show.

    No signal is sent, so no system call is interrupted. The handler is a built-in that only clears a flag.
    """

    def __init__(self, signum: signal.Signals) -> None:
        self._signum = signum
        self._pending: dict[int, object] = {}
        self._handler = self._pending.pop
        self._is_asked = False

    def install(self) -> None:
        if signal.getsignal(self._signum) == signal.SIG_DFL:
            signal.signal(self._signum, self._handler)

    def remove(self) -> None:
        if signal.getsignal(self._signum) is self._handler:
            signal.signal(self._signum, signal.SIG_DFL)

    def has_run(self) -> bool:
        """Whether it has since the last call."""
        has_run = self._is_asked and not self._pending
        self._is_asked = signal.getsignal(self._signum) is self._handler
        if self._is_asked:
            self._pending[self._signum] = None
            _thread.interrupt_main(self._signum)
        return has_run


class _Mark:
    """Set as a frame's trace function, to recognise the frame later without keeping its variables alive."""

    def __call__(self, *_: object) -> None:
        pass


class LoopObserver:
    """Finds the innermost loop that holds all that a thread does over a span of time.

    A `for` loop comes to an end, so going round one is work. A `while` loop may be a wait that never ends.
    """

    def __init__(self, span: float) -> None:
        self._span = span
        self._mark = _Mark()
        self._began = 0.0
        self._offsets: list[set[int]] = []  # seen in each frame that has lasted since the span began
        self._has_moved = False

    def reset(self) -> None:
        self._offsets = []

    def shows_work(self, stack: list[FrameType], has_run: bool) -> bool:
        lasting = 0
        for frame, offsets in zip(stack, self._offsets, strict=False):
            if frame.f_trace is None or (
                isinstance(frame.f_trace, _Mark) and frame.f_trace is not self._mark
            ):
                break
            offsets.add(frame.f_lasti)
            lasting += 1
        if not lasting:
            self._begin(stack)
            return False
        self._has_moved |= has_run or lasting < len(self._offsets) or len(self._offsets[lasting - 1]) > 1
        del self._offsets[lasting:]
        works = any(map(_is_batch_call, stack[lasting:])) or (
            self._has_moved
            and time.monotonic() - self._began >= self._span
            and not _is_in_open_loop(stack[lasting - 1].f_code, self._offsets[-1])
        )
        if works:
            self._begin(stack)
        return works

    def _begin(self, stack: list[FrameType]) -> None:
        self._mark, self._began, self._has_moved = _Mark(), time.monotonic(), False
        self._offsets = [{frame.f_lasti} for frame in stack]
        for frame in stack:
            if frame.f_trace is None or isinstance(frame.f_trace, _Mark):  # A debugger's is left in place.
                frame.f_trace = self._mark


def _is_batch_call(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    return name in _STEP_METHODS or (module_of(frame), name) in _BATCH_CALLS


class _Loop(NamedTuple):
    first: int
    last: int
    is_open: bool  # nothing says that it will end

    def holds(self, offset: int) -> bool:
        return self.first <= offset <= self.last


def _is_in_open_loop(code: CodeType, offsets: set[int]) -> bool:
    around = [loop for loop in _loops(code) if all(map(loop.holds, offsets))]
    return bool(around) and min(around, key=lambda loop: loop.last - loop.first).is_open


def _jumps_back(instruction: dis.Instruction) -> bool:
    is_jump = instruction.opcode in (*dis.hasjrel, *dis.hasjabs)
    is_yield_from = instruction.opname == "JUMP_BACKWARD_NO_INTERRUPT"
    return is_jump and not is_yield_from and instruction.argval <= instruction.offset


@functools.lru_cache(64)
def _loops(code: CodeType) -> list[_Loop]:
    """Read from the bytecode, because the source may have been edited since the job began."""
    for_loops: list[_Loop] = []
    jumps_back: dict[int, int] = {}
    names: list[str] = []  # on the current line
    start, previous = 0, ""
    for instruction in dis.get_instructions(code):
        if previous != "EXTENDED_ARG":
            start = instruction.offset
        previous = instruction.opname
        if instruction.starts_line:
            names = []
        if instruction.opcode in dis.hasname:
            names.append(instruction.argval)
        if instruction.opname == "FOR_ITER":
            is_endless = "range" not in names and not _ENDLESS_ITERATORS.isdisjoint(names)
            for_loops.append(_Loop(start, instruction.argval - 1, is_endless))
        elif _jumps_back(instruction):
            jumps_back[instruction.argval] = instruction.offset
    # Newer Pythons put exception handlers last, and jump back from them into the middle of a loop.
    return for_loops + [
        _Loop(first, last, True)
        for first, last in jumps_back.items()
        if not any(first == loop.first or loop.holds(first) > loop.holds(last) for loop in for_loops)
    ]
