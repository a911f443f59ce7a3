"""`core.init()`: checking its arguments, and choosing a backend."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from determined_lite._internal.backends.base import Backend, Options
from determined_lite._internal.backends.standalone.backend import open_standalone
from determined_lite._internal.backends.supervision import FORK_VARIABLE, note_error, note_secrets
from determined_lite._internal.checkpoint.retention import Keep
from determined_lite._internal.health.guard import Guard
from determined_lite._internal.hooks import attached
from determined_lite._internal.hooks.base import Hook
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.record.runs.claim import RESUME_MODES
from determined_lite._internal.record.runs.hparams import for_record, to_dict
from determined_lite._internal.schedulers import determined, torchrun
from determined_lite._internal.stopping import exit_code
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.stopping.stop_file import watch_stop_file
from determined_lite._internal.storage import backlog_folder, outages
from determined_lite._internal.storage.store import check_name
from determined_lite._internal.tensorboard.session import TensorboardMode
from determined_lite._internal.util import secrets, values
from determined_lite.core import _distributed, _fault_injection, _preempt
from determined_lite.core._context import Context
from determined_lite.core._distributed import DistributedContext
from determined_lite.core._preempt import PreemptMode

_UNITS = ("batches", "epochs", "records")


def init(
    *,
    distributed: DistributedContext | None = None,
    storage_manager: Any = None,
    checkpoint_storage: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
    run: str | None = None,
    hparams: Any = None,
    allow_changed_hparams: bool = False,
    resume: str = "auto",
    warm_start: str | os.PathLike[str] | None = None,
    fork: str | None = None,
    keep: Keep | None = None,
    guard: Guard | None = None,
    max_length: Mapping[str, int] | int | None = None,
    hooks: Sequence[Hook] = (),
) -> Context:
    """Begin an attempt of a run, new or unfinished. Every rank calls this.

    In a trial on a Determined cluster the master keeps the run. `run`, `resume`, `keep` and
    `allow_changed_hparams` then do not apply, and the default storage is the experiment's.

    Args:
        distributed: This process's place among the ranks. By default it is read from torchrun or srun.
        storage_manager: A `StorageManager`, instead of `checkpoint_storage`.
        checkpoint_storage: A path, a `file://`, `s3://`, `gs://` or `az://` URL, or a Determined config
            dict. The default is `DET_LITE_STORAGE`, else the user data folder.
        preempt_mode: Which ranks call `should_preempt()`.
        tensorboard_mode: Whether metrics and files reach TensorBoard by themselves.
        run: The run's name. The default is `DET_LITE_RUN`; with none, the same command continues its run.
        hparams: A mapping, dataclass, argparse namespace or Hydra config. See `Context.hparams`.
        allow_changed_hparams: Let a named run continue with other hparams.
        resume: "auto" continues if it can; "must" and "never" raise rather than start anew or continue;
            "take_over" evicts a live attempt. `DET_LITE_RESUME` replaces "auto".
        warm_start: A checkpoint's name or a local path, used while the run has no checkpoint of its own.
        fork: A checkpoint such as "RUN@STEP". A new run begins with a copy of it, and of the metrics up to
            it. `DET_LITE_FORK` replaces this.
        keep: Which checkpoints to keep. By default none is deleted.
        guard: Stops the run if it diverges, and has its next attempt go back.
        max_length: The length of the one operation outside a search, such as `{"batches": 1000}`.
        hooks: Objects that are told how the run goes.

    Returns:
        The context. Use it in a `with` block, whose end waits for saves and records the outcome.

    Raises:
        HparamsChanged: A named run was last started with other hparams.
        RunInUse: Another live process is training the named run.
        RunNotFound: `resume="must"` was given, and there is no checkpoint to continue from.
        RunExists: `resume="never"` was given, and the name is in use. Or another run has the fork's name.
        CheckpointNotFound: `warm_start` or `fork` names no checkpoint.
        StorageError: The storage cannot be read or written.
        ValueError: An argument or a launcher's variable is wrong.

    Example:
        ```python
        with core.init(checkpoint_storage="runs", run="lm", hparams={"lr": 3e-4}) as ctx:
            print(ctx.info.attempt, ctx.hparams["lr"])
        ```
    """
    if storage_manager is not None and checkpoint_storage is not None:
        raise ValueError("Pass either storage_manager or checkpoint_storage, not both.")
    if keep is not None and not isinstance(keep, Keep):
        raise TypeError(f"keep must be a core.Keep, such as core.Keep(latest=2), not {keep!r}")
    if guard is not None and not isinstance(guard, Guard):
        raise TypeError(f'guard must be a core.Guard, such as core.Guard(metric="loss"), not {guard!r}')
    if fork is not None and (not isinstance(fork, str) or warm_start is not None):
        raise ValueError('fork takes a name such as "RUN@STEP", and cannot be combined with warm_start.')
    name = (os.environ.get("DET_LITE_RUN") or None) if run is None else run
    options = Options(
        storage=checkpoint_storage if storage_manager is None else storage_manager,
        run=None if name is None else check_name(name, "run name"),
        run_argument=run,
        hparams=to_dict(hparams),
        allow_changed_hparams=allow_changed_hparams,
        resume=_resume_mode(resume),
        warm_start=None if warm_start is None else os.fspath(warm_start),
        fork=fork,
        keep=keep,
        guard=guard,
        max_length=_length(max_length),
        automatic_tensorboard=TensorboardMode(tensorboard_mode) is TensorboardMode.AUTO,
        hooks=attached.checked_types(hooks),
    )
    secrets.remember_process(options.storage)
    for_record(options.hparams)  # Every rank must know their secrets, and refuse what cannot be recorded.
    note_secrets()
    preempt_mode = PreemptMode(preempt_mode)
    _preempt.check_settings()
    outages.configured_limit()
    backlog_folder.configured_limit()
    exit_code.exit_if_cancelled()
    task = determined.find_task()
    if task is not None and guard is not None and guard.retries:
        raise ValueError(
            "On a Determined cluster the master chooses the checkpoint, so the guard cannot go back. "
            "Use core.Guard(retries=0), which only stops the trial."
        )

    distributed = distributed or _detect_ranks(task)
    interruptions = Interruptions()
    try:
        options = options._replace(hooks=attached.prepare(options.hooks) if distributed.rank == 0 else ())
        options = _fault_injection.confined(options) if distributed.rank == 0 else options
        backend = _open_backend(task, options, distributed._groups, interruptions)
        if watch := watch_stop_file(interruptions.request_stop):
            backend.on_end(lambda *_: watch.stop())
    except BaseException as error:
        note_error(error)
        distributed._groups.abort(error)
        distributed.close()
        raise
    return Context(backend, options, distributed, preempt_mode, interruptions)


def _detect_ranks(task: determined.Task | None) -> DistributedContext:
    distributed = _distributed.detect()
    if task is not None and distributed.size == 1:
        several_slots = len(task.cluster["slot_ids"]) > 1 and not torchrun.has_world_size(os.environ)
        if several_slots or len(task.cluster["container_addrs"]) > 1:
            raise ValueError(
                "you must provide a valid DistributedContext for a multi-slot task: start the script with "
                "torchrun, or pass core.init(distributed=...)"
            )
    return distributed


def _open_backend(
    task: determined.Task | None, options: Options, groups: ProcessGroups, interruptions: Interruptions
) -> Backend:
    if task is None:
        return open_standalone(options, groups, interruptions)
    if options.fork is not None:
        raise ValueError("fork= does not work on a Determined cluster. Use Continue Trial, or warm_start=.")
    if task.trial is not None and os.environ.get(FORK_VARIABLE):
        raise ValueError(
            f"{FORK_VARIABLE} does not work in a trial on a Determined cluster. Unset it, and use Continue "
            "Trial or warm_start=."
        )
    from determined_lite._internal.backends.master.backend import open_master

    return open_master(task, options, groups, interruptions)


def _resume_mode(argument: str) -> str:
    overridden = argument == "auto" and os.environ.get("DET_LITE_RESUME")
    mode = overridden or argument
    if mode not in RESUME_MODES:
        source = "DET_LITE_RESUME" if overridden else "resume"
        raise ValueError(f"{source} must be one of {', '.join(RESUME_MODES)}, not {mode!r}")
    return mode


def _length(max_length: Mapping[str, int] | int | None) -> tuple[str | None, int] | None:
    if max_length is None:
        return None
    items = list(max_length.items()) if isinstance(max_length, Mapping) else [(None, max_length)]
    if len(items) != 1 or items[0][0] not in (*_UNITS, None):
        raise ValueError(
            f'max_length must name one of {", ".join(_UNITS)}, like {{"batches": 1000}}: {max_length!r}'
        )
    unit, length = items[0][0], values.step_count(items[0][1], "max_length")
    if length == 0:
        raise ValueError("max_length must be 1 or more")
    return unit, length
