"""Showing a search as it goes: a line for each trial that ends, or on a terminal a live table."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from determined_lite import errors
from determined_lite._internal.launch.run_experiment import Watch
from determined_lite._internal.launch.search_worker import Ended
from determined_lite._internal.query.runs import Run, open_run
from determined_lite._internal.record.runs import hparams
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.names import run_name
from determined_lite._internal.search.searchers.space import Point
from determined_lite._internal.util import secrets
from determined_lite._internal.util.background import Periodic

if TYPE_CHECKING:
    from rich.table import Table

logger = logging.getLogger(__name__)

_TAIL_LINES = 12
_FAILURES_WITH_TAILS = 3
_REDRAW_SECONDS = 1.0
_FRAME_LINES = 6


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = "" if value is None else str(value)
    return text if text.isprintable() else repr(text)


def counts(ended: Mapping[str, int]) -> str:
    words = {"stopped": "stopped early", "invalid": "with invalid hparams"}
    parts = [f"{count} {words.get(outcome, outcome)}" for outcome, count in ended.items() if count]
    total = sum(ended.values())
    return f"{total} trial{'s' * (total != 1)} ended" + (f" ({', '.join(parts)})" if parts else "")


def _searched(experiment: Experiment, point: Point) -> dict[str, str]:
    values = experiment.file.space.searched(point)
    masked = hparams.for_record({".".join(path): value for path, value in values.items()})
    return {shown(name): shown(value) or repr(value) for name, value in masked.items()}


class Lines:
    def __init__(self, experiment: Experiment, *, shows_tails: bool) -> None:
        self.only_trouble = False
        self._experiment = experiment
        self._tails_left = _FAILURES_WITH_TAILS if shows_tails else 0
        self._warned: set[str] = set()

    def __call__(self, ended: Ended | None) -> None:
        state = self._experiment.state
        for kind, text in list(state.warnings.items()):
            if kind not in self._warned:
                self._warned.add(kind)
                logger.warning("%s", text)
        if ended is None:
            return
        is_trouble = ended.outcome == "failed" or ended.error is not None
        if self.only_trouble and not is_trouble:
            return
        trial = ended.trial
        line = f"Trial {trial.number} {ended.outcome}"
        if ended.outcome == "stopped":
            line += f" at {shown(state.plan.time_metric)} {state.times_of(trial)[len(trial.scores) - 1]}"
        if trial.best is not None:
            line += f", best {shown(state.plan.metric)} {shown(trial.best)}"
        if values := _searched(self._experiment, trial.point):
            line += f" ({' '.join(f'{name}={value}' for name, value in values.items())})"
        if ended.outcome in ("failed", "invalid") and ended.reason:
            line += f": {ended.reason}"
        if ended.error:
            line += f", but its entrypoint failed: {shown(ended.error)}"
        if is_trouble and self._tails_left:
            self._tails_left -= 1
            tail = secrets.mask_text(ended.tail).splitlines()[-_TAIL_LINES:]
            line += "".join(f"\n    {shown(text.expandtabs())}" for text in tail)
        logger.info("%s", line)


class _TrialTable:
    """The running trials of all workers, and below them the best of those that have ended."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._runs: dict[int, Run] = {}

    def _step(self, number: int) -> Any:
        try:
            if number not in self._runs:
                name = run_name(self._experiment.name, number)
                self._runs[number] = open_run(name, self._experiment.store)
            return self._runs[number]._summary().get("steps_completed")
        except errors.Error:
            return None

    def render(self, height: int) -> "Table":
        from rich import box
        from rich.table import Table
        from rich.text import Text

        experiment = self._experiment
        with experiment.log.lock:
            state = experiment.state
            running, leaders, ended = list(state.open.values()), list(state.leaders), dict(state.ended)
            failed_later = {error.trial.number for error in state.errors}
            title = f"{shown(experiment.name)}: {state.done} of {state.plan.trials} trials"
        room = max(height - _FRAME_LINES, 2)
        running = running[: max(room // 2, room - len(leaders))]
        self._runs = {
            trial.number: self._runs[trial.number] for trial in running if trial.number in self._runs
        }

        table = Table(title=Text(title), caption=Text(counts(ended)), box=box.SIMPLE_HEAD, min_width=60)
        names = [shown(".".join(dimension.path)) for dimension in experiment.file.space.dimensions]
        for heading in ("trial", "state", "step", f"best {shown(state.plan.metric)}"):
            table.add_column(Text(heading), no_wrap=True)
        for heading in names:
            table.add_column(Text(heading), no_wrap=True, max_width=24)

        def add(point: Point, *cells: object) -> None:
            table.add_row(*(Text(shown(cell)) for cell in (*cells, *_searched(experiment, point).values())))

        for trial in running:
            doing = "running" if trial.worker else "waiting"
            if rungs := len(state.times_of(trial)):
                doing += f", rung {len(trial.scores)}/{rungs}"
            add(trial.point, trial.number, doing, self._step(trial.number), trial.best)
        for result in leaders[: room - len(running)]:
            outcome = result.outcome + (", then failed" if result.number in failed_later else "")
            add(result.point, result.number, outcome, None, result.best)
        return table


@contextlib.contextmanager
def live_table(experiment: Experiment, lines: Lines) -> Iterator[Watch]:
    from rich.live import Live

    lines.only_trouble = True
    table, live = _TrialTable(experiment), Live(auto_refresh=False)

    def draw() -> None:
        live.update(table.render(live.console.height), refresh=True)

    with live, contextlib.ExitStack() as cleanup:
        # While it is live, what goes to sys.stderr appears above the table.
        for handler in logging.getLogger("determined_lite").handlers:
            if isinstance(handler, logging.StreamHandler) and (earlier := handler.setStream(sys.stderr)):
                cleanup.callback(handler.setStream, earlier)
        drawing = Periodic("Drawing the table", draw, _REDRAW_SECONDS)
        drawing.wake()
        drawing.start()
        cleanup.callback(draw)
        cleanup.callback(drawing.stop)
        yield lines
