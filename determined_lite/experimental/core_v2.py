"""Determined's Core API as a module: `init()` sets `train`, `checkpoint` and the others, until `close()`."""

import atexit
import dataclasses
import sys
from typing import Any

from determined_lite import core
from determined_lite._internal.backends.standalone.continuation import Continuation
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.checkpoint import direction, names
from determined_lite._internal.query import annotations
from determined_lite._internal.record import ids
from determined_lite._internal.schedulers import determined
from determined_lite._internal.search.names import folder_name
from determined_lite._internal.stopping import script_end
from determined_lite._internal.util import secrets, values
from determined_lite._internal.util.cluster_info import ClusterInfo
from determined_lite.core import (
    DistributedContext as DistributedContext,
    PreemptMode as PreemptMode,
    TensorboardMode as TensorboardMode,
)
from determined_lite.experimental._determined import Determined

train: core.TrainContext
checkpoint: core.CheckpointContext
distributed: DistributedContext
preempt: core.PreemptContext
searcher: core.SearcherContext
info: ClusterInfo

_PARTS = ("train", "checkpoint", "distributed", "preempt", "searcher", "info")
globals().update(dict.fromkeys(_PARTS))

_context: core.Context | None = None
_script_end = script_end.ScriptEnd()

script_end.watch_exits()  # Now, because `sys.exit(main())` looks up the function before `main` runs.


@dataclasses.dataclass
class Config:
    """Describes the run. A trial of a search or of a Determined cluster ignores it.

    Attributes:
        name: The run's display name.
        hparams: As for `core.init()`.
        data: Anything else, for `info.user_data`.
        description: The run's note.
        labels: The run's tags.
        workspace: It is only recorded.
        project: It is only recorded.
        checkpoint_storage: As for `core.init()`.
        searcher: Its `metric` and `smaller_is_better` rank the checkpoints.
        external_experiment_id: Runs that share it are the trials of one experiment.
        external_trial_id: The same ids continue the same run. Without it, the same command does.
    """

    name: str | None = None
    hparams: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    description: str | None = None
    labels: list[str] | None = None
    workspace: str | None = None
    project: str | None = None
    checkpoint_storage: str | dict[str, Any] | None = None
    searcher: dict[str, Any] | None = None
    external_experiment_id: str | None = None
    external_trial_id: str | None = None


DefaultConfig = UnmanagedConfig = Config


def init_context(
    *,
    config: Config | None = None,
    defaults: Config | None = None,
    unmanaged: Config | None = None,
    client: Determined | None = None,
    distributed: DistributedContext | None = None,
    checkpoint_storage: Any = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
    **options: Any,
) -> core.Context:
    """Begin an attempt as `core.init()` does, and return its context for a `with` block.

    Args:
        config: Describes the run. `defaults` and `unmanaged` are its older halves.
        client: Its storage is the default.
        **options: Further arguments for `core.init()`, such as `keep` and `allow_changed_hparams`.
    """
    is_managed = _is_managed()
    config = Config() if is_managed else config or _merged(defaults, unmanaged)
    # These raise for a bad value before any attempt has begun.
    about = _about(config)
    change = annotations.Change.of(config.labels or (), (), config.description, config.name)
    external = [str(it) for it in (config.external_experiment_id, config.external_trial_id) if it is not None]
    if config.external_trial_id is not None:
        options.setdefault("run", "+".join(map(folder_name, external)))
    default_storage: Any = client._store if client and not is_managed else None
    context = core.init(
        distributed=distributed,
        checkpoint_storage=checkpoint_storage or config.checkpoint_storage or default_storage,
        preempt_mode=preempt_mode,
        tensorboard_mode=tensorboard_mode,
        **{"hparams": config.hparams, **options},
    )
    if is_managed or context.info.master_url:
        return context
    context.info.user_data = config.data or {}
    context.info.trial.experiment_id = ids.id_of(ids.experiment_of(context.info.run_name, about))
    try:
        if context.distributed.rank == 0:
            (log := context._backend.open_log()).update_about(lambda _: about)
            if context.info.attempt == 1:  # Later, the user may have edited them.
                change.apply(log)
    except BaseException as error:
        context.close(exc_val=error)
        raise
    return context


def _is_managed() -> bool:
    task, job = determined.find_task(), LaunchConfig.received()
    continued = Continuation.received(job)
    return bool((task and task.trial) or (job and job.read_trial()) or (continued and continued.experiment))


def _merged(defaults: Config | None, unmanaged: Config | None) -> Config:
    given = (pair for it in (unmanaged, defaults) if it for pair in vars(it).items())
    return Config(**{name: value for name, value in given if value is not None})


def _about(config: Config) -> dict[str, Any]:
    """What the run's record keeps of the config, besides its hparams and annotations."""
    secrets.remember_process()
    fields = {name: getattr(config, name) for name in ("data", "searcher", "workspace", "project")}
    kept = values.plain_dict({name: it for name, it in fields.items() if it is not None}, "config")
    experiment = None if config.external_experiment_id is None else str(config.external_experiment_id)
    about: dict[str, Any] = {"unmanaged": {"experiment": experiment, "config": secrets.mask(kept)}}
    if metric := (config.searcher or {}).get("metric"):
        given = (config.searcher or {}).get("smaller_is_better", direction.plain_direction(metric))
        about["objective"] = [metric, given is None or bool(given)]
    return about


def init(
    *,
    config: Config | None = None,
    defaults: Config | None = None,
    unmanaged: Config | None = None,
    client: Determined | None = None,
    distributed: DistributedContext | None = None,
    checkpoint_storage: Any = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
    **options: Any,
) -> None:
    """Like `init_context()`, but set this module's `train`, `checkpoint`, `distributed`, `preempt`,
    `searcher` and `info`.

    The attempt lasts until `close()`, the next `init()`, or the end of the script.
    """
    global _context, _script_end
    _end(sys.exc_info()[1] or _script_end.exception())  # A notebook goes on after an uncaught error.
    _context = init_context(
        config=config,
        defaults=defaults,
        unmanaged=unmanaged,
        client=client,
        distributed=distributed,
        checkpoint_storage=checkpoint_storage,
        preempt_mode=preempt_mode,
        tensorboard_mode=tensorboard_mode,
        **options,
    )
    _script_end = script_end.ScriptEnd()
    _context.start()
    globals().update({name: getattr(_context, name) for name in _PARTS})
    atexit.register(_close_at_exit)


def close() -> None:
    """End the attempt. While an exception is being handled, as in `finally`, this records a failure."""
    _end(sys.exc_info()[1])


def _end(error: BaseException | None) -> None:
    global _context
    context, _context = _context, None
    atexit.unregister(_close_at_exit)
    if context is not None:
        context.close(exc_val=error)


def _close_at_exit() -> None:
    if _context is not None:
        _context._close_in_exit_handler(_script_end.exception())


def url_reverse_webui_exp_view() -> str:
    """The run's URL, which `det-lite show` takes."""
    if _context is None:
        raise RuntimeError("Call core_v2.init() first.")
    return names.url(_context._backend.store, _context.info.run_name)
