"""Code that the trainers' callbacks share. It opens the run, finds the resume point and times saves."""

import contextlib
import hashlib
import inspect
import logging
import math
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from determined_lite import core, errors
from determined_lite._internal.checkpoint.fork import BEST_MODEL_PIN
from determined_lite._internal.health import weights
from determined_lite.constants import TRAINING, VALIDATION

logger = logging.getLogger(__name__)

FileTest = Callable[[str], bool]

EVALUATION = "evaluation"  # the group of evaluations outside training, which score no checkpoint
TEST = "test"

# For each of the script's contexts, the callback whose trainer has stored a checkpoint in it.
_owners: weakref.WeakKeyDictionary[core.Context, object] = weakref.WeakKeyDictionary()


class Start(NamedTuple):
    checkpoint: str
    is_warm: bool  # only its weights are wanted


class TrainerRun:
    """Wraps the script's context, or opens its own for as long as the trainer trains."""

    def __init__(
        self,
        context: core.Context | None,
        options: Mapping[str, Any],
        save_seconds: float | None,
        *,
        reshard: bool,
    ) -> None:
        if context is not None and not isinstance(context, core.Context):
            raise TypeError(f"DetCallback takes what core.init() returned, not a {type(context).__name__}.")
        if unknown := sorted(options.keys() - inspect.signature(core.init).parameters.keys()):
            raise TypeError(f"{unknown[0]!r} is an argument of neither DetCallback nor core.init().")
        if context is not None and options:
            raise ValueError(f"DetCallback was given a context, so pass {min(options)}= to core.init().")
        if save_seconds is not None and not 0 <= save_seconds < math.inf:
            raise ValueError(f"save_seconds must be 0 or more, or None, not {save_seconds!r}")
        if not isinstance(reshard, bool):
            raise TypeError(
                f"DetCallback carries over all state, so reshard is True or False, not {reshard!r}."
            )
        guard = context._guard.guard if context else options.get("guard")
        if isinstance(guard, core.Guard) and guard.retries:
            raise ValueError(
                "The trainer draws its own batches, so the guard cannot skip those that made a run diverge. "
                "Use core.Guard(retries=0), which stops the run and goes back to a healthy checkpoint, or "
                "train in your own loop with data.ResumableLoader."
            )
        self._given = self._context = context
        self._options = dict(options)
        self._save_seconds, self._reshard = save_seconds, reshard
        self._has_trained = self._has_completed = False
        self._token = object()
        self._is_chief = True
        self._unreported: list[tuple[str, int, dict[str, Any]]] = []
        self._validated_step: int | None = None
        # Given a report's group, step and metrics, it returns the metrics to store.
        self.adapt: Callable[[str, int, Mapping[str, Any]], Mapping[str, Any]] = lambda _, __, it: it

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
        self._has_completed = False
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
            if _owners.get(self.context, self._token) is not self._token:
                raise ValueError(
                    f"Run {self.context.info.run_name!r} already holds another trainer's checkpoints, and a "
                    "restart could not tell them apart. Give each trainer its own core.init(run=...)."
                )
            self._is_chief, self._validated_step = self.context.distributed.rank == 0, None
            self._send_unreported()
            yield
        self._has_completed = self._given is None

    @property
    def folder_name(self) -> str:
        """A file name that is the same at each of this run's starts, and differs from any other run's."""
        name, store = self.context.info.run_name, self.context._backend.registry.reader.catalog.store
        digest = hashlib.sha256(f"{store.url}\n{name}".encode()).hexdigest()
        return re.sub(r"[^\w.-]", "-", name)[:100] + f"-{digest[:8]}"

    @contextlib.contextmanager
    def checking(self, model: Any) -> Iterator[None]:
        """Mark the checkpoint that is stored in this block as unhealthy if the model's weights are."""
        monitor = self.context._backend.registry.monitor
        monitor.weights_problem = weights.problem_in(model)
        try:
            yield
        finally:
            monitor.weights_problem = None

    def note_saved(self) -> None:
        _owners[self.context] = self._token

    def stays_stopped(self, step: int, *, by_stock_rule: bool | None) -> bool:
        """Whether a run that had stopped early still has. `by_stock_rule` is None if a stock callback did not
        stop it, and otherwise says whether that callback would do so with its present settings.
        """
        stays = not self.context._backend.changed_hparams if by_stock_rule is None else by_stock_rule
        if stays and self._is_chief:
            logger.warning(
                "The run stopped early at step %d, so it trains no further. To go on, %s.",
                step,
                "start it with changed hparams" if by_stock_rule is None else "relax or remove that callback",
            )
        return stays

    def require_reshard(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Refuse settings that divide the data in another way than the checkpoint's, unless `reshard` is set.

        All ranks call this together, since each may have its own dataset.
        """
        own = [f"the {name} from {then[name]} to {now[name]}" for name in now if then[name] != now[name]]
        if not (changes := next(filter(None, self.context.distributed.allgather(own)), None)):
            return
        cause = f"This job changes {' and '.join(changes)}, so the data cannot continue exactly"
        if not self._reshard:
            raise errors.StateMismatch(
                f"{cause} from the checkpoint of run {self.context.info.run_name!r}. Go back to the earlier "
                "settings, or pass DetCallback(reshard=True) to continue although samples may be repeated or "
                "left out, or start a new run from these weights with warm_start."
            )
        if self._is_chief:
            logger.warning("%s. It goes on because of reshard=True.", cause)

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

    def protect_best(self, uuid: str) -> None:
        """Keep this checkpoint from retention, in place of the one that was the best before."""
        catalog = self.context._backend.registry.reader.catalog

        def move_pin() -> None:
            if (run := catalog.manifest(uuid).run) is None:
                return
            catalog.pin(uuid, BEST_MODEL_PIN)
            log = catalog.log(run)
            with log.lock:
                pinned = [each.uuid for each in log.state.checkpoints.values() if BEST_MODEL_PIN in each.pins]
            for other in set(pinned) - {uuid}:
                log.change_pins(other, lambda pins: [pin for pin in pins if pin != BEST_MODEL_PIN])

        self.context._groups.world.run_on_chief("DetCallback", move_pin)

    def save_is_due(self) -> bool:
        """All ranks call this together."""
        return self._save_seconds is not None and self.context.checkpoint.is_due(self._save_seconds)

    def report_validation(self, step: int, epochs: float, metrics: Mapping[str, Any], **more: Any) -> None:
        """Report a validation during training, with the progress that a search's `time_metric` may name."""
        if metrics:
            # A master refuses a name that is repeated within a step.
            is_first, self._validated_step = self._validated_step != step, step
            progress = {"batches": step, "epochs": epochs, **more} if is_first else {}
            added = {name: value for name, value in progress.items() if name not in metrics}
            self.report(VALIDATION, step, {**metrics, **added})

    def report(self, group: str, step: int, metrics: Mapping[str, Any]) -> None:
        """Without an open context, a report reopens the callback's own run if that is complete.

        Otherwise it waits for training to begin, because reopening an unfinished run would complete it.
        """
        metrics = self.adapt(group, step, metrics)
        if values := {name: value for name, value in metrics.items() if value is not None}:
            self._unreported.append((group, step, values))
        if self.is_open:
            self._is_chief = self.context.distributed.rank == 0
            self._send_unreported()
        elif self._has_completed and self._is_chief and self._unreported:
            # The chief does this alone, because the other ranks may have left by now.
            alone = {**self._options, "distributed": core.DummyDistributedContext()}
            with core.init(**alone) as self._context:
                self._send_unreported()

    def _send_unreported(self) -> None:
        reports, self._unreported = self._unreported, []
        for group, step, values in reports:
            # These two groups keep each metric from the lowest rank that has it.
            if self._is_chief or group in (TRAINING, VALIDATION):
                self.context.train.report_metrics(group, step, values)
