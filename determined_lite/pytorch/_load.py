"""Building a trial from a checkpoint's folder, and the files that a save includes for that."""

import contextlib
import json
import os
import pathlib
import pkgutil
import sys
from typing import Any

from determined_lite import errors
from determined_lite._internal.record.runs import identity
from determined_lite._internal.record.runs.hparams import for_record
from determined_lite._internal.record.source.selection import LeftOut, read_source
from determined_lite._internal.state import file_format
from determined_lite._internal.util import source_secrets
from determined_lite._internal.util.importing import import_from_path
from determined_lite.constants import METADATA_FILE
from determined_lite.pytorch import _contents
from determined_lite.pytorch._contents import LOAD_DATA_FILE
from determined_lite.pytorch._context import PyTorchTrialContext
from determined_lite.pytorch._trial import PyTorchTrial


class CheckpointLoadContext(PyTorchTrialContext):
    """A context for building a trial outside a run, as for inference. Its models stay on their device.

    Args:
        hparams: What `get_hparams()` returns.
        exp_conf: What `get_experiment_config()` returns.
    """

    def __init__(self, hparams: dict[str, Any] | None = None, exp_conf: dict[str, Any] | None = None) -> None:
        super().__init__(None, hparams, exp_conf)


def load_trial_from_checkpoint_path(
    path: str | os.PathLike[str],
    trial_class: type[PyTorchTrial] | None = None,
    trial_kwargs: dict[str, Any] | None = None,
    torch_load_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Build the trial that saved a checkpoint, here or on Determined, and give its models their weights.

    Args:
        path: The checkpoint's folder, such as one that you have downloaded.
        trial_class: The trial's class. Without it, the class is imported from the checkpoint's `code/`,
            which runs that code.
        trial_kwargs: Arguments for the trial's constructor, after the context.
        torch_load_kwargs: Accepted for Determined's scripts, and ignored. Loading is always restricted.
        **kwargs: Likewise.

    Raises:
        CheckpointNotFound: `path` is not a folder.
        StateMismatch: The folder is no checkpoint of such a trial, or its class cannot be imported.

    Example:
        ```python
        model = pytorch.load_trial_from_checkpoint_path("downloaded", MyTrial).model
        ```
    """
    folder = pathlib.Path(path).absolute()
    if not folder.is_dir():
        raise errors.CheckpointNotFound(f"{path} is not a folder. Download the checkpoint first.")
    contents = _contents.with_current_keys(_contents.read_contents(folder, only_models=True))
    # Before Determined 0.17.8, a download put the same facts into the metadata.
    about = _read_json(folder, LOAD_DATA_FILE) or _read_json(folder, METADATA_FILE)
    config = about.get("experiment_config")
    context = CheckpointLoadContext(about.get("hparams"), config)
    with contextlib.ExitStack() as stack:
        if trial_class is None:
            if (folder / "code").is_dir():  # An installed package's trial has none.
                stack.enter_context(import_from_path(folder / "code"))
            trial_class = _import_class(
                about.get("trial_cls_spec") or (config or {}).get("entrypoint"), folder
            )
        trial = trial_class(context, **(trial_kwargs or {}))
    weights = contents["models_state_dict"]
    if len(weights) < len(context.models):
        raise errors.StateMismatch(
            f"{path} has {len(weights)} model(s), and the trial {len(context.models)}."
        )
    for model, saved in zip(context.models, weights, strict=False):
        _contents.load_model(model, saved)
    return trial


def _read_json(folder: pathlib.Path, name: str) -> dict[str, Any]:
    with file_format.parsing(name, str(folder)):
        return dict(json.loads((folder / name).read_bytes())) if (folder / name).is_file() else {}


def _import_class(spec: object, folder: pathlib.Path) -> type[PyTorchTrial]:
    try:
        found = pkgutil.resolve_name(str(spec))
    except (ImportError, AttributeError, ValueError) as error:
        raise errors.StateMismatch(
            f"The class {spec} cannot be imported from {folder / 'code'}: {error}. Pass trial_class."
        ) from error
    if not (isinstance(found, type) and issubclass(found, PyTorchTrial)):
        raise errors.StateMismatch(
            f"{spec} is no determined_lite PyTorchTrial. If its code imports `determined`, start this script "
            "with `det-lite run --as-determined`. Otherwise pass trial_class."
        )
    return found


def files_for_loading(trial: PyTorchTrial, context: PyTorchTrialContext) -> dict[str, bytes]:
    """The trial's settings, and the modules of its project that have been imported. Secrets are masked."""
    module, texts = sys.modules.get(type(trial).__module__), {}
    name = type(trial).__module__
    if file := getattr(module, "__file__", None):
        own = pathlib.Path(os.path.abspath(file))
        if name == "__main__":
            name = getattr(getattr(module, "__spec__", None), "name", own.stem)
        root = own.parents[name.count(".") + (own.stem == "__init__")]
        for path in map(pathlib.Path, {os.path.abspath(each) for each in identity.project_modules()}):
            if path.is_relative_to(root):
                with contextlib.suppress(LeftOut):
                    texts[f"code/{path.relative_to(root).as_posix()}"] = read_source(path, own)
    about = {
        "trial_type": "PyTorchTrial",
        "trial_cls_spec": f"{name}:{type(trial).__qualname__}",
        "hparams": context._hparams and for_record(context._hparams),
        "experiment_config": context._exp_conf and for_record(context._exp_conf),
    }
    files = {
        path: text.encode(errors="surrogateescape") for path, text in source_secrets.mask_files(texts).items()
    }
    return files | {LOAD_DATA_FILE: json.dumps(about).encode()}
