"""Code that the trainers' callbacks share. It opens the run, finds the resume point and times saves."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from determined_lite import core, errors

FileTest = Callable[[str], bool]


class Start(NamedTuple):
    checkpoint: str
    is_warm: bool  # only its weights are wanted


class TrainerRun:
    """Wraps the script's context, or opens its own for as long as the trainer trains."""

    def __init__(
        self, context: core.Context | None, options: Mapping[str, Any], save_seconds: float | None
    ) -> None:
        if context is not None and not isinstance(context, core.Context):
            raise TypeError(f"DetCallback takes what core.init() returned, not a {type(context).__name__}.")
        if unknown := sorted(options.keys() - inspect.signature(core.init).parameters.keys()):
            raise TypeError(f"{unknown[0]!r} is an argument of neither DetCallback nor core.init().")
        if context is not None and options:
            raise ValueError(f"DetCallback was given a context, so pass {min(options)}= to core.init().")
        if save_seconds is not None and not 0 <= save_seconds < math.inf:
            raise ValueError(f"save_seconds must be 0 or more, or None, not {save_seconds!r}")
        self._given = self._context = context
        self._options = dict(options)
        self._save_seconds = save_seconds
        self._has_trained = False

    @property
    def is_open(self) -> bool:
        return self._context is not None and not self._context._closed

    @property
    def context(self) -> core.Context:
        if self._context is None or not self.is_open:
            raise RuntimeError(
                "DetCallback has no open context. Its own lasts only while the trainer trains; for longer, "
                "train inside `with core.init() as ctx:` and use DetCallback(ctx)."
            )
        return self._context

    @contextlib.contextmanager
    def training(
        self, size: int, ranks: Callable[[], core.DistributedContext] | None = None
    ) -> Iterator[None]:
        """`size` is the trainer's number of ranks, and `ranks` describes them if their variables do not."""
        with contextlib.ExitStack() as stack:
            if self._given is None:
                distributed = self._options.get("distributed") or (ranks() if ranks else None)
                self._context = stack.enter_context(
                    core.init(**{**self._options, "distributed": distributed})
                )
                # A second call of the trainer continues the same run.
                self._options.update(run=self._context.info.run_name, resume="auto")
                self._has_trained = False
            if self.context.distributed.size != size:
                raise ValueError(
                    f"The trainer has {size} rank(s), but core.init() found {self.context.distributed.size}. "
                    "Start the script with `det-lite run --nproc-per-node N` and give the trainer as many."
                )
            yield

    def find_start(self, marks: FileTest, expected: str) -> Start | None:
        """Find the newest intact checkpoint with a file that `marks` accepts, or else the warm start.

        All ranks call this together.
        """
        has_trained, self._has_trained = self._has_trained, True
        if has_trained:
            return None  # The trainer's own state is newer than what the context began with.
        return self.context._groups.world.run_on_chief(
            "DetCallback", lambda: self._choose_start(marks, expected)
        )

    def _choose_start(self, marks: FileTest, expected: str) -> Start | None:
        points, latest = self.context._backend.registry.resume_points, self.context.info.latest_checkpoint
        if latest is None:
            return None
        if latest == points.reader.warm_start:
            return Start(latest, is_warm=True)

        def fits(uuid: str) -> bool:
            return any(marks(file.path) for file in points.reader.catalog.manifest(uuid).files)

        if fits(latest):
            return Start(latest, is_warm=False)
        # The script has stored something else since, such as an exported model.
        if found := points.newest_whole(list(filter(fits, points.own("files")))):
            return Start(found, is_warm=False)
        raise errors.StateMismatch(
            f"Run {self.context.info.run_name!r} has checkpoints, but none with {expected}, so this trainer "
            "cannot continue it. Choose another run name."
        )

    def checkpoint_at(self, step: int, marks: FileTest) -> str | None:
        """Find that step's newest checkpoint with a file that `marks` accepts. All ranks call this."""
        points = self.context._backend.registry.resume_points

        def find() -> str | None:
            for manifest in map(points.reader.catalog.manifest, points.own("files")):
                is_marked = any(marks(file.path) for file in manifest.files)
                if is_marked and manifest.metadata.get("steps_completed") == step:
                    return manifest.uuid
            return None

        return self.context._groups.world.run_on_chief("DetCallback", find)

    def save_is_due(self) -> bool:
        """All ranks call this together."""
        return self._save_seconds is not None and self.context.checkpoint.is_due(self._save_seconds)

    def report(self, group: str, step: int, metrics: Mapping[str, Any]) -> None:
        if not self.is_open or self.context.distributed.rank != 0:
            return
        if values := {name: value for name, value in metrics.items() if value is not None}:
            self.context.train.report_metrics(group, step, values)
