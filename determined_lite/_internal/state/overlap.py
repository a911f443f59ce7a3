"""Copies weights and optimizer state while the next forward and backward pass run.

Version counters cannot guard such a copy, since they miss `.data` and fused optimizers. So the copy is made
from a copy-on-write clone. If torch is asked to write to the tensor meanwhile, in whatever way, it first
moves the tensor to new memory. The optimizer's step waits for the copy only to avoid that cost.

Code outside torch can still write to the clone's memory. A tensor that has any view, such as NumPy's, is
therefore copied at once. That leaves code that has kept a bare address, which a sample of the bytes detects.

torch moves a tensor without a lock, so only one of the script's threads may use it meanwhile.
"""

import collections
import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.state import kinds, shards
from determined_lite._internal.state.staging import WORTH_DEFERRING
from determined_lite._internal.state.training import gradients, wrappers

_SAMPLES = 32


class _Copy(NamedTuple):
    name: str
    clone: Any
    target: Any
    watched: memoryview  # bytes from all over the clone's memory
    sample: bytes  # their values when save() was called
    storage: Any  # of the script's tensor


class _Queue:
    """Copies that are made by whichever thread needs them first."""

    def __init__(self, made: collections.deque[_Copy], changed: list[str]) -> None:
        self.waiting: collections.deque[_Copy] = collections.deque()
        self._made, self._changed = made, changed
        self._lock = threading.Lock()

    def copy_all(self) -> None:
        with self._lock:
            while self.waiting:
                # A copy leaves the queue only once it is made, because a signal may interrupt this thread.
                self._make(self.waiting[0])
                self._made.append(self.waiting.popleft())

    def _make(self, copy: _Copy) -> None:
        with kinds.import_torch().inference_mode():
            copy.target.copy_(copy.clone)
        if copy.watched.tobytes() != copy.sample:
            self._changed.append(copy.name)


class Overlap:
    """The copies that one save leaves for later. The save thread calls `finish`, and the loop the rest."""

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        """Choose among the tensors of `objects`. Do so before `state_dict()`, which makes views of them."""
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._made: collections.deque[_Copy] = collections.deque()
        self._changed: list[str] = []
        self._trained, self._frozen = (_Queue(self._made, self._changed) for _ in range(2))
        self._chosen: weakref.WeakKeyDictionary[Any, _Queue] = weakref.WeakKeyDictionary()  # by storage
        for tensor, is_trained in _weights_and_optimizer_state(objects):
            if (storage := _unshared_storage(tensor)) is not None:
                self._chosen[storage] = self._trained if is_trained else self._frozen

    def defer(self, name: str, value: Any, target: Any) -> bool:
        """Take over the copy of `value` into `target`, if it is one of the chosen tensors."""
        if not self._chosen or (queue := self._chosen.pop(storage := value.untyped_storage(), None)) is None:
            return False
        watched = _spread_bytes(storage)  # After the clone, asking for the address would count as a write.
        try:
            clone = kinds.import_torch()._lazy_clone(value)
        except RuntimeError:  # Its memory is pinned, or shared with other processes.
            return False
        queue.waiting.append(_Copy(name, clone, target, watched, watched.tobytes(), storage))
        return True

    def before_step(self) -> None:
        """Wait for the tensors that an optimizer changes."""
        if os.getpid() == self._pid:  # In a forked child, nothing would release the lock.
            self._trained.copy_all()
            self.release()

    def finish(self) -> None:
        """Make the copies that are left. Raise if one of them may mix two steps."""
        self._copy_all()
        if self._changed:
            raise errors.StateMismatch(
                f"{self._changed[0]} was changed by code outside torch while save(overlap=True) was copying "
                "it, so that checkpoint was not committed. Earlier ones are unaffected. Save without overlap."
            )

    def release(self) -> None:
        """Drop the copied clones. On another thread, that could free memory that an operation is reading."""
        while self._made and threading.get_ident() == self._thread:
            storage = self._made.popleft().storage
            # Make the tensor ordinary again, since resizing a copy-on-write one breaks it in torch 2.13.
            with contextlib.suppress(RuntimeError):  # The script has resized it already.
                storage.data_ptr()

    def close(self) -> None:
        self._copy_all()
        self.release()

    def _copy_all(self) -> None:
        self._trained.copy_all()
        self._frozen.copy_all()


def _weights_and_optimizer_state(objects: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    """Each tensor, and whether an optimizer's step may change it."""
    for target in objects:
        if kinds.is_module(target):
            yield from ((each, each.requires_grad) for each in wrappers.named_parameters(target).values())
        elif kinds.is_optimizer(target):
            yield from ((each, each.requires_grad) for each in gradients.parameters_of(target))
            for state in getattr(wrappers.local_optimizer(target), "state", {}).values():
                values = state.values() if isinstance(state, dict) else ()
                yield from ((each, True) for each in values if kinds.is_tensor(each))


def _unshared_storage(tensor: Any) -> Any:
    """The storage of a large tensor on the CPU, if torch allocated it and nothing else refers to it."""
    if type(tensor) not in kinds.plain_tensor_types():
        return _unshared_storage(shards.local(tensor)) if kinds.is_dtensor(tensor) else None
    if tensor.numel() * tensor.itemsize < WORTH_DEFERRING:
        return None
    torch = kinds.import_torch()
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    storage = tensor.untyped_storage()
    has_views = torch._C._storage_Use_Count(storage._cdata) > 2  # `tensor` and `storage` count.
    # DLPack keeps the tensor itself. So does autograd, but DLPack refuses tensors that need gradients.
    is_exported = not tensor.requires_grad and tensor._use_count() > 1
    return storage if storage.resizable() and not has_views and not is_exported else None


def _spread_bytes(storage: Any) -> memoryview:
    size = storage.nbytes()
    memory = memoryview((ctypes.c_char * size).from_address(storage.data_ptr())).cast("B")
    return memory[:: size // _SAMPLES | 1]  # An odd stride meets each byte of a number in turn.
