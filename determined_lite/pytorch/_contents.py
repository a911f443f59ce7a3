"""Reads a checkpoint's folder into the dict that callbacks see, which has Determined's keys.

Nothing here runs code that a file names.
"""

import collections
import json
import pathlib
import pickle
import re
import zipfile
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy
import torch

from determined_lite import errors
from determined_lite._internal.query.results.loading import load
from determined_lite._internal.state import file_format

Contents = dict[str, Any]

# For each list in that dict, the name that its members have in our saves.
LISTS = {
    "models_state_dict": "model",
    "optimizers_state_dict": "optimizer",
    "lr_schedulers_state_dict": "lr_scheduler",
}
SCALER = "scaler_state_dict"
LOAD_DATA_FILE = "load_data.json"

_STATE_FILES = ("state_dict.pth", "determined/state_dict.pth", "pedl/state_dict.pth", "checkpoint.pt")
_OLDER_KEYS = dict(zip(("model_state_dict", "optimizer_state_dict", "lr_scheduler"), LISTS, strict=True))


def entry_name(kind: str, place: int) -> str:
    return f"{kind}_{place}" if place else kind


def is_ours(folder: pathlib.Path) -> bool:
    return (folder / file_format.INDEX_FILE).is_file() and (folder / file_format.rank_file(0)).is_file()


def read_contents(folder: pathlib.Path, *, only_models: bool = False) -> Contents:
    return _read_ours(folder, only_models) if is_ours(folder) else _read_determined(folder)


def with_current_keys(contents: Contents) -> Contents:
    older = {key: [contents[old]] for old, key in _OLDER_KEYS.items() if old in contents}
    return older | contents


def load_model(model: torch.nn.Module, weights: dict[str, Any]) -> None:
    """Load weights whether or not they were saved under DDP."""
    inner = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    live = inner.state_dict().keys()
    if live != weights.keys() and all(key.startswith("module.") for key in weights):
        torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(weights, "module.")
    # Our saves leave out the names that torch.compile() adds.
    compiled = {key.replace("_orig_mod.", ""): key for key in live if "_orig_mod." in key}
    inner.load_state_dict(
        {compiled.get(key, key): it for key, it in weights.items()} if compiled else weights
    )


def _read_ours(folder: pathlib.Path, only_models: bool) -> Contents:
    with file_format.parsing(file_format.rank_file(0), str(folder)):
        names = list(json.loads((folder / file_format.rank_file(0)).read_bytes())["entries"])
    kinds = "model|edits" if only_models else "|".join([*LISTS.values(), "scaler", "callbacks", "edits"])
    entries: dict[str, Any] = {
        name: collections.OrderedDict() for name in names if re.fullmatch(rf"({kinds})(_\d+)?", name)
    }
    if "model" not in entries:
        raise errors.StateMismatch(f"Checkpoint {folder.name} has no entry 'model'. It holds {names}.")
    load(folder.absolute(), entries)
    contents: Contents = {key: _numbered(entries, kind) for key, kind in LISTS.items() if kind in entries}
    contents["callbacks"] = entries.get("callbacks", {})
    if "scaler" in entries:
        contents[SCALER] = entries["scaler"]
    return contents | dict(entries.get("edits", {}))


def _numbered(entries: dict[str, Any], kind: str) -> list[Any]:
    return [entries[name] for place in range(len(entries)) if (name := entry_name(kind, place)) in entries]


def _read_determined(folder: pathlib.Path) -> Contents:
    path = next((folder / name for name in _STATE_FILES if (folder / name).is_file()), None)
    if path is None:
        raise errors.StateMismatch(
            f"{folder} is no checkpoint of a PyTorchTrial: it has neither {file_format.INDEX_FILE} nor "
            f"{_STATE_FILES[0]}."
        )
    known = set(map(_identity, torch.serialization.get_safe_globals()))
    try:
        with torch.serialization.safe_globals([it for it in _plain_data() if _identity(it) not in known]):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, zipfile.BadZipFile, RuntimeError, EOFError, LookupError) as error:
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise errors.StateMismatch(
                f"{path} refers to {refused[1]}, and loading that could run code. If you trust the file, "
                "first pass that class to torch.serialization.add_safe_globals()."
            ) from None
        raise errors.CheckpointCorrupt(
            f"{path} is damaged, or holds more than tensors and plain data."
        ) from error
    if not isinstance(contents, dict) or "models_state_dict" not in with_current_keys(contents):
        raise errors.StateMismatch(f"{path} holds no models_state_dict, so no PyTorchTrial wrote it.")
    return contents


def _identity(allowed: Any) -> Any:
    return allowed[1] if isinstance(allowed, tuple) else allowed


def _plain_data() -> Iterable[Any]:
    """What a pickle needs for NumPy's arrays and scalars, under the names of NumPy 1 and 2."""
    array, scalar = numpy.empty(0).__reduce__()[0], numpy.float64().__reduce__()[0]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        yield from ((array, f"{module}._reconstruct"), (scalar, f"{module}.scalar"))
    yield from (numpy.ndarray, numpy.dtype)
    yield from {type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def read_counters(folder: pathlib.Path) -> dict[str, int]:
    """Determined's `trial_id`, `batches_trained` and `last_val`, as far as the checkpoint has them."""
    for name, batches in (
        ("trial_state.pkl", "batches_trained"),
        ("workload_sequencer.pkl", "steps_completed"),
    ):
        if (folder / name).is_file():
            try:
                with (folder / name).open("rb") as file:
                    saved = _PlainUnpickler(file).load()
                count = saved[batches] if batches in saved else saved["latest_batch"]
                counters = {key: int(saved.get(key) or 0) for key in ("trial_id", "last_val")}
                return counters | {"batches_trained": int(count)}
            except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
                raise errors.CheckpointCorrupt(f"{folder / name} holds no plain counters: {error}") from None
    return {}
