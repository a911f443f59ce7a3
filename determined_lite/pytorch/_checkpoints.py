"""Saves and restores a trial's objects, and shows its callbacks the dict that they know from Determined."""

import contextlib
import copy
import logging
import pathlib
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch

from determined_lite import errors
from determined_lite._internal.checkpoint.save import is_reserved
from determined_lite._internal.state import capture, handlers, kinds
from determined_lite._internal.state.loading.randomness import Generators
from determined_lite._internal.state.training import settings
from determined_lite.pytorch import _contents
from determined_lite.pytorch._callback import PyTorchCallback, any_overrides
from determined_lite.pytorch._contents import LISTS, SCALER, Contents
from determined_lite.pytorch._context import PyTorchTrialContext
from determined_lite.pytorch._load import files_for_loading
from determined_lite.pytorch._models import modes_kept
from determined_lite.pytorch._overlap import may_overlap
from determined_lite.pytorch._start import Start
from determined_lite.pytorch._trial import PyTorchTrial

logger = logging.getLogger(__name__)


class Checkpoints:
    def __init__(
        self, trial: PyTorchTrial, context: PyTorchTrialContext, callbacks: Mapping[str, PyTorchCallback]
    ) -> None:
        self._trial, self._context, self._callbacks = trial, context, callbacks
        self._run = context._core
        self._loader: dict[str, Any] = {}
        self._files: dict[str, bytes] | None = None

    def check(self) -> None:
        """Raise now what a save would raise later."""
        capture.check(handlers.targets(self._objects()))
        self._check_callbacks()

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """For calls that an unbroken run would not make. A callback may draw numbers, or call `eval()`."""
        context = self._context
        gpus = [context.device] if context.device.type == "cuda" else []
        generators = Generators(self._trial, self._callbacks)
        with generators.kept(), torch.random.fork_rng(gpus), modes_kept(context.models):
            yield

    def save(
        self, batches: int, loop: Callable[[], dict[str, Any]], *, is_scheduled: bool, trains_on: bool
    ) -> None:
        """`loop` returns what the loop needs besides the trial's objects."""
        kept = contextlib.nullcontext if is_scheduled else self.undisturbed
        with kept():
            callbacks = {name: callback.state_dict() for name, callback in self._callbacks.items()}
            is_chief = self._context.distributed.rank == 0
            edits, files = (self._edits(callbacks), self._written_files()) if is_chief else ({}, {})
        state = {**self._objects(), **self._loader, "callbacks": callbacks, "edits": edits, "loop": loop()}
        metadata = {"framework": f"torch-{torch.__version__}", "format": "safetensors"}
        waits = any_overrides(self._callbacks.values(), "on_checkpoint_upload_end")
        overlap = trains_on and not waits and may_overlap(self._context)
        saving = self._run.checkpoint.save(state, batches, metadata, files=files, overlap=overlap)
        if waits:
            saving.wait()
            with kept():
                for callback in self._callbacks.values():
                    callback.on_checkpoint_upload_end(uuid=saving.uuid)

    def resume(self, start: Start, loader: Any) -> tuple[int, dict[str, Any]]:
        """Load one of our saves, if `start` has one. Return its batch count, and what `save()` was given."""
        self._check_callbacks()
        self._loader = {} if loader is None else {"data": loader}
        state = {**self._objects(), **self._loader, "callbacks": {}, "edits": {}, "loop": {}}
        # The loop decides whether another number of ranks is acceptable.
        batches = self._run.checkpoint._resume(
            state, list(state), [], continues_warm_start=start.contents is None
        )
        if state["loop"]:
            with self.undisturbed():
                self._finish_resume(state["callbacks"], state["edits"])
        return batches, state["loop"]

    def load_contents(self, start: Start) -> None:
        """Load a checkpoint that `resume()` has left alone."""
        if start.contents is None:
            return
        for callback in self._callbacks.values():
            callback.on_checkpoint_load_start(start.contents)
        contents = _contents.with_current_keys(start.contents)
        try:
            loaded = self._load_objects(contents)
        except (RuntimeError, ValueError, KeyError) as error:
            raise errors.StateMismatch(
                f"Checkpoint {start.checkpoint} does not fit {type(self._trial).__name__}: {error}\n"
                "A callback can adapt it in on_checkpoint_load_start()."
            ) from error
        if not start.batches:
            self._keep_own_settings(loaded)
        if generators := contents.get("rng_state"):
            self._set_generators(generators)
        self._load_callbacks(contents.get("callbacks", {}))

    def _keep_own_settings(self, loaded: list[str]) -> None:
        """A saved optimizer brings its own learning rate, which must not replace that of a new trial."""
        if not all(kinds.is_scheduler(each._scheduler) for each in self._context.lr_schedulers):
            return  # Only that scheduler knows which rate is right.
        changes = self._run.checkpoint._ready_saver().loop.apply_settings_to(loaded)
        if self._context.distributed.rank == 0 and (line := settings.announcement(changes)):
            logger.warning("%s", line)

    def _lists(self) -> dict[str, list[Any]]:
        context = self._context
        schedulers = [each._scheduler for each in context.lr_schedulers]
        return dict(zip(LISTS, (context.models, context.optimizers, schedulers), strict=True))

    def _objects(self) -> dict[str, Any]:
        objects = {
            _contents.entry_name(LISTS[key], place): each
            for key, members in self._lists().items()
            for place, each in enumerate(members)
        }
        return objects if self._context._scaler is None else objects | {"scaler": self._context._scaler}

    def _check_callbacks(self) -> None:
        states = {}
        with self.undisturbed():
            for name, callback in self._callbacks.items():
                with contextlib.suppress(Exception):  # A callback may have no state before training.
                    states[name] = callback.state_dict()
        capture.check({"callbacks": states})

    def _contents(self, callbacks: dict[str, Any]) -> Contents:
        contents: Contents = {key: [it.state_dict() for it in each] for key, each in self._lists().items()}
        contents["callbacks"] = callbacks
        contents["rng_state"] = {
            "cpu_rng_state": torch.get_rng_state(),
            "np_rng_state": numpy.random.get_state(),
            "random_rng_state": random.getstate(),
        }
        if self._context._scaler is not None:
            contents[SCALER] = self._context._scaler.state_dict()
        return contents

    def _edited(self, contents: Contents, method: str) -> Contents:
        """Let the callbacks edit a copy, and return the keys that they added or changed."""
        edited = _copied(contents)
        for callback in self._callbacks.values():
            getattr(callback, method)(edited)
        return {key: it for key, it in edited.items() if key not in contents or _differs(it, contents[key])}

    def _edits(self, callbacks: dict[str, Any]) -> Contents:
        if not any_overrides(self._callbacks.values(), "on_checkpoint_save_start"):
            return {}
        return self._edited(self._contents(callbacks), "on_checkpoint_save_start")

    def _finish_resume(self, callbacks: dict[str, Any], edits: Contents) -> None:
        """The objects are as they were at the save. Only what a callback changes now is loaded over that."""
        if any_overrides(self._callbacks.values(), "on_checkpoint_load_start"):
            contents = self._contents(callbacks) | self._context.distributed.broadcast(edits)
            changed = self._edited(contents, "on_checkpoint_load_start")
            self._load_objects(changed)
            callbacks = changed.get("callbacks", callbacks)
        self._load_callbacks(callbacks)

    def _written_files(self) -> dict[str, bytes]:
        if self._files is None:
            self._files = files_for_loading(self._trial, self._context)
        if not any_overrides(self._callbacks.values(), "on_checkpoint_end", "on_checkpoint_write_end"):
            return self._files
        with tempfile.TemporaryDirectory() as folder:
            for callback in self._callbacks.values():
                callback.on_checkpoint_end(folder)
                callback.on_checkpoint_write_end(folder)
            written = filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*"))
            return self._files | {
                _stored_path(path.relative_to(folder).as_posix()): path.read_bytes() for path in written
            }

    def _load_objects(self, contents: Contents) -> list[str]:
        """Load what `contents` has, and return the names that those objects have in a save."""
        loaded = []
        for key, members in self._lists().items():
            if key not in contents:
                continue
            if len(contents[key]) < len(members):
                raise ValueError(f"it has {len(contents[key])} in {key}, and the trial needs {len(members)}.")
            for place, (member, saved) in enumerate(zip(members, contents[key], strict=False)):
                if isinstance(member, torch.nn.Module):
                    _contents.load_model(member, saved)
                else:
                    member.load_state_dict(saved)
                loaded.append(_contents.entry_name(LISTS[key], place))
        if contents.get(SCALER) and self._context._scaler is not None:
            self._context._scaler.load_state_dict(contents[SCALER])
        return loaded

    def _load_callbacks(self, states: Mapping[str, Any]) -> None:
        for name, callback in self._callbacks.items():
            if name in states:
                callback.load_state_dict(states[name])
            elif any_overrides([callback], "load_state_dict"):
                logger.warning("The checkpoint has no state for the callback %r, so that starts anew.", name)

    def _set_generators(self, saved: dict[str, Any]) -> None:
        random.setstate(saved["random_rng_state"])
        numpy.random.set_state(saved["np_rng_state"])
        torch.set_rng_state(saved["cpu_rng_state"])
        if "gpu_rng_state" in saved and self._context.device.type == "cuda":
            torch.cuda.set_rng_state(saved["gpu_rng_state"], self._context.device)


def _stored_path(path: str) -> str:
    """A callback's choice of a name must not cost the save."""
    if not is_reserved(path):
        return path
    logger.warning("A checkpoint has its own %s, so the callback's is stored as callbacks/%s.", path, path)
    return f"callbacks/{path}"


def _copied(value: Any) -> Any:
    """New lists and dicts around the same tensors."""
    if type(value) is list:
        return [*map(_copied, value)]
    if isinstance(value, dict):
        value = copy.copy(value)
        for key in value:
            value[key] = _copied(value[key])
    return value


def _differs(copied: Any, original: Any) -> bool:
    if isinstance(copied, dict) and isinstance(original, dict):
        return copied.keys() != original.keys() or any(_differs(copied[it], original[it]) for it in copied)
    if type(copied) is type(original) is list:
        return len(copied) != len(original) or any(map(_differs, copied, original))
    return copied is not original
