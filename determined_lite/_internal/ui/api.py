"""What the page can ask for and do. `ui/src/types.ts` describes the answers."""

import asyncio
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import pydantic
from fastapi import APIRouter, Query, Request, Response

from determined_lite._internal.query import annotations, comparing
from determined_lite._internal.query.diff import Side, diff
from determined_lite._internal.query.watching import costs, details, output, searches
from determined_lite._internal.query.watching.curves import CurveReader, View
from determined_lite._internal.query.watching.damage import collected_warnings
from determined_lite._internal.query.watching.watcher import RunWatcher, Watched
from determined_lite._internal.ui.replies import Prepared, reply
from determined_lite.constants import VERSION

Names = Annotated[list[str], Query(max_length=100)]
Count = Annotated[int, Query(ge=0)]
Offset = Annotated[int | None, Query(ge=0)]

_ROW_FIELDS = (
    *("name", "display_name", "steps_completed", "progress", "status", "experiment", "trial"),
    *("attempts", "checkpoints", "started", "updated", "tags", "note"),
)
# A chart of many runs gets fewer points of each.
_INTERVALS_PER_CHART = 6000
_INTERVALS_PER_CURVE = (150, 700)


def _row(watched: Watched) -> dict[str, Any]:
    run = watched.overview
    return {
        **{field: getattr(run, field) for field in _ROW_FIELDS},
        "state": "stopped-early" if run.stopped_early else run.state,
        "values": {key: value for key, value in comparing.summary(run).items() if "." in key},
        "larger_is_better": [name for name, it in run.extremes.items() if it.smaller_is_better is False],
        "revision": watched.revision,
        "warnings": watched.warnings,
    }


def table_routes(watcher: RunWatcher, *, read_only: bool) -> APIRouter:
    router = APIRouter()
    rows: dict[str, tuple[Watched, Prepared]] = {}

    def prepared_row(run: Watched) -> Prepared:
        known = rows.get(run.log.name)
        if known is None or known[0] is not run:
            known = rows[run.log.name] = run, Prepared(_row(run))
        return known[1]

    @router.get("/site")
    def site(request: Request) -> Response:
        facts = {"storage": watcher.store.url, "read_only": read_only, "poll_seconds": watcher.poll_seconds}
        return reply(request, {**facts, "version": VERSION})

    @router.get("/runs")
    def runs(request: Request) -> Response:
        table = watcher.table()
        return reply(request, {**table._asdict(), "runs": [*map(prepared_row, table.runs)]})

    @router.post("/refresh", status_code=204)
    def refresh() -> None:
        watcher.poll(everything=True)

    @router.get("/matching")
    def matching(request: Request, hparam: Names = []) -> Response:  # noqa: B006
        overviews = [run.overview for run in watcher.runs()] if hparam else []
        return reply(request, [run.name for run in comparing.select(overviews, hparams=hparam)])

    @router.get("/search")
    def search(request: Request, name: str) -> Response:
        return reply(request, searches.describe(watcher.experiment(name)))

    @router.get("/diff")
    def differences(request: Request, first: str, second: str) -> Response:
        # `Side.find` also takes URLs of other storages, which the watcher refuses.
        sides = (Side.find(watcher.store, watcher.run(name).log.name) for name in (first, second))
        return reply(request, diff(*sides))

    return router


def run_routes(watcher: RunWatcher) -> APIRouter:
    router, cost_reader = APIRouter(), costs.CostReader()

    @router.get("/run")
    def row(request: Request, run: str) -> Response:
        return reply(request, _row(watcher.run(run, max_age=watcher.poll_seconds / 2)))

    @router.get("/details")
    def about(request: Request, run: str) -> Response:
        if is_loading := watcher.is_loading:  # Its forks may be missing, so the page asks again.
            watcher.poll()
        with collected_warnings() as warnings:
            found = details.details(watcher.run(run).log, watcher.runs())
        return reply(request, {**found, "is_loading": is_loading, "warnings": warnings})

    @router.get("/attempts")
    def attempts(request: Request, run: str) -> Response:
        with collected_warnings() as warnings:
            return reply(request, {"items": cost_reader.attempts(watcher.run(run).log), "warnings": warnings})

    @router.get("/checkpoints")
    def checkpoints(request: Request, run: str) -> Response:
        return reply(request, details.checkpoints(watcher.run(run).log))

    @router.get("/output")
    def piece(
        request: Request, run: str, attempt: Count, node: Count, start: Offset = None, end: Offset = None
    ) -> Response:
        return reply(request, output.read_piece(watcher.run(run).log, attempt, node, start, end))

    @router.get("/matches")
    def matches(request: Request, run: str, attempt: Count, node: Count, text: str) -> Response:
        return reply(request, output.find_lines(watcher.run(run).log, attempt, node, text))

    @router.get("/media")
    def media(request: Request, run: str) -> Response:
        with collected_warnings() as warnings:
            return reply(request, {"items": details.media(watcher.run(run).log), "warnings": warnings})

    @router.get("/media-file")
    def media_file(request: Request, run: str, file: str) -> Response:
        content = details.media_file(watcher.run(run).log, file)
        return (
            Response(content, media_type="image/png")
            if isinstance(content, bytes)
            else reply(request, content)
        )

    return router


def chart_routes(watcher: RunWatcher) -> APIRouter:
    router, reader = APIRouter(), CurveReader()
    # A long curve takes memory while it is read, so the charts take turns on one thread.
    thread, turn = ThreadPoolExecutor(1, "det-lite: curves"), asyncio.Lock()

    async def answer(request: Request, runs: list[str], read: Callable[[Watched], Iterable[Any]]) -> Response:
        def work() -> Response:
            found, warnings = watcher.of_each(runs, read)
            return reply(request, {"items": found, "warnings": warnings})

        async with turn:
            if await request.is_disconnected():  # The user has moved on.
                return Response()
            return await asyncio.wrap_future(thread.submit(work))

    @router.get("/metrics")
    async def metrics(request: Request, run: Names) -> Response:
        return await answer(request, run, reader.names)

    @router.get("/curves")
    async def curves(
        request: Request,
        run: Names,
        group: Names,
        name: str,
        x: str = "steps_completed",
        start: pydantic.FiniteFloat | None = None,
        end: pydantic.FiniteFloat | None = None,
        rolled_back: bool = False,
        is_system: bool = False,
    ) -> Response:
        least, most = _INTERVALS_PER_CURVE
        intervals = min(max(_INTERVALS_PER_CHART // len(run), least), most)
        span = -math.inf if start is None else start, math.inf if end is None else end
        view = View(x, *span, intervals, rolled_back, is_system)
        return await answer(request, run, lambda it: reader.curves(it, group, name, view))

    return router


class _Annotation(pydantic.BaseModel):
    runs: list[str]
    add_tags: list[str] = []
    remove_tags: list[str] = []
    note: str | None = None
    display_name: str | None = None


class _Pin(pydantic.BaseModel):
    run: str
    checkpoint: str
    pinned: bool


class _Stop(pydantic.BaseModel):
    run: str


def action_routes(watcher: RunWatcher) -> APIRouter:
    """Each appends an entry to a run's log. None deletes anything."""
    router = APIRouter()

    @router.post("/annotate", status_code=204)
    def annotate(body: _Annotation) -> None:
        change = annotations.Change.of(body.add_tags, body.remove_tags, body.note, body.display_name)
        for name in body.runs:
            with watcher.writing(name) as log:
                change.apply(log)

    @router.post("/pin", status_code=204)
    def pin(body: _Pin) -> None:
        with watcher.writing(body.run) as log:
            if body.pinned:
                annotations.pin(log, body.checkpoint, None)
            else:
                annotations.unpin(log, body.checkpoint)

    @router.post("/stop", status_code=204)
    def stop(body: _Stop) -> None:
        with watcher.writing(body.run) as log:
            log.request_stop()

    return router
