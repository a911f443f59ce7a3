"""What the fake master remembers of its one trial, and the rules by which it answers."""

import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

TRIAL_ID, EXPERIMENT_ID, STORAGE_ID = 7, 3, 11

_LARGEST_INT32 = 2**31 - 1

Json = dict[str, Any]


class Request(NamedTuple):
    """One request as it arrived. `path` is without `/api/v1`."""

    method: str
    path: str
    query: dict[str, str]
    body: Any


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class MasterState:
    """The part of `FakeMaster` that needs no network.

    Attributes:
        config: The experiment's config.
        operations: The lengths still to hand out, as masters up to 0.37 do. None is a later master.
        checkpoints: Each one's report by its id, oldest first. Deletion changes its `state`.
        status, progress, metadata, early_exit: The latest that the trial has reported.
        alerts, sources, searcher_metrics: All that it has reported.
        acknowledged: Whether the current allocation has acknowledged a preemption.
        experiment_error: Why the searcher has ended the experiment, if it has.
    """

    def __init__(self, config: Json, operations: list[int] | None) -> None:
        self.config = config
        self.operations = operations
        self.checkpoints: dict[str, Json] = {}
        self.status: str | None = None
        self.progress: float | None = None
        self.metadata: Json = {}
        self.early_exit: str | None = None
        self.alerts: list[Json] = []
        self.sources: list[Json] = []
        self.searcher_metrics: list[float] = []
        self.acknowledged = False
        self.experiment_error: str | None = None
        self._run_id = 0
        self._is_preemptible = True
        self._preempting = False
        self._preempt_step: int | None = None
        self._rows: dict[tuple[str, int], Json] = {}
        self._timed_rows: list[tuple[str, Json]] = []
        self._groups_of_run: set[str] = set()
        self._changed = threading.Condition()
        self._away = False
        self._epoch = 0  # Pending long polls return when this changes.

    def preempt(self) -> None:
        """Ask the current allocation to stop."""
        with self._changed:
            self._preempting = True
            self._changed.notify_all()

    def preempt_at(self, steps_completed: int) -> None:
        """Ask for a stop, once, when metrics arrive for this step or a later one. Reports take time."""
        self._preempt_step = steps_completed

    def metrics(self, group: str = "training") -> list[Json]:
        """A dict for each step with its `steps_completed`, or for each of the profiler's reports."""
        with self._changed:
            stepped = [
                {**values, "steps_completed": step}
                for (name, step), values in sorted(self._rows.items())
                if name == group
            ]
            return stepped + [values for name, values in self._timed_rows if name == group]

    @property
    def latest_checkpoint(self) -> str | None:
        """What the next allocation is told to resume from. Of one step, it is the oldest, as it may be."""
        whole = [each for each in self.checkpoints.values() if each["state"] == "STATE_COMPLETED"]
        latest = max(whole, key=lambda each: each["metadata"]["steps_completed"], default=None)
        return None if latest is None else str(latest["uuid"])

    def _allocate(self, task_type: str) -> int:
        with self._changed:
            self._is_preemptible = task_type in ("TRIAL", "GENERIC")
            self._run_id += 1
            self._preempting = self.acknowledged = False
            self._groups_of_run.clear()
            self._release_polls()
            return self._run_id

    def _release_polls(self) -> None:
        with self._changed:
            self._epoch += 1
            self._changed.notify_all()

    def _answer(self, request: Request) -> Json:
        trial, run, signals = f"/trials/{TRIAL_ID}", f"/runs/{TRIAL_ID}", "/allocations/[^/]+/signals"
        routes: dict[str, Callable[[Request], Json | None]] = {
            "POST /runs/start": lambda _: {"storageId": STORAGE_ID},
            f"GET {signals}/preemption": self._hold_until_preempted,
            f"POST {signals}/ack_preemption": lambda _: setattr(self, "acknowledged", True),
            f"POST {trial}/metrics": self._add_metrics,
            f"POST {trial}/progress": lambda r: setattr(self, "progress", r.body["progress"]),
            f"POST {trial}/runner/metadata": lambda r: setattr(self, "status", r.body["state"]),
            f"POST {trial}/early_exit": self._exit_early,
            f"(GET|POST) {run}/metadata": self._run_metadata,
            f"GET /experiments/{EXPERIMENT_ID}/searcher/best_searcher_validation_metric": self._best,
            "POST /checkpoints": self._add_checkpoint,
            "PATCH /checkpoints": self._patch_checkpoints,
            "GET /checkpoints/[^/]+": lambda r: {"checkpoint": self._checkpoint(r.path.rpartition("/")[2])},
            f"GET {trial}/checkpoints": self._list_checkpoints,
            "POST /webhooks/custom": lambda r: self.alerts.append(r.body["data"]),
            "POST /trial-source-info": self._add_source,
        }
        if self.operations is not None:
            routes[f"GET {trial}/searcher/operation"] = self._next_operation
            routes[f"POST {trial}/searcher/completed_operation"] = self._complete_operation
        for pattern, handle in routes.items():
            if re.fullmatch(pattern, f"{request.method} {request.path}"):
                with self._changed:
                    try:
                        return handle(request) or {}
                    except (KeyError, TypeError, ValueError) as error:
                        raise Refusal(400, f"malformed request: {error!r}") from None
        raise Refusal(501, "Not Implemented")

    def _hold_until_preempted(self, request: Request) -> Json:
        if not self._is_preemptible:
            raise Refusal(500, "allocation is not preemptible")
        epoch, seconds = self._epoch, int(request.query.get("timeout_seconds", 0))
        self._changed.wait_for(lambda: self._preempting or self._away or self._epoch != epoch, seconds)
        return {"preempt": self._preempting and self._epoch == epoch}

    def _add_metrics(self, request: Request) -> None:
        group, report = request.body["group"], request.body["metrics"]
        values, step = dict(report["metrics"]["avgMetrics"]), report["stepsCompleted"]
        if not group or "." in group:
            raise Refusal(400, "a metric group needs a name without dots")
        if report["trialRunId"] != self._run_id:
            raise Refusal(400, f"run id {report['trialRunId']} is not the current one, {self._run_id}")
        if step is None:
            self._timed_rows.append((group, values))
            return
        if step > _LARGEST_INT32:
            raise Refusal(400, f"the step {step} is no int32")
        if group == "validation":
            self._show_to_searcher(values)
        if report["metrics"].get("batchMetrics") is not None:
            values["batch_metrics"] = report["metrics"]["batchMetrics"]
        if group not in self._groups_of_run:  # A new allocation replaces the rows from this step on.
            self._groups_of_run.add(group)
            self._rows = {key: row for key, row in self._rows.items() if key[0] != group or key[1] < step}
        stored = self._rows.setdefault((group, step), {})
        if clashes := stored.keys() & values.keys():
            raise Refusal(500, f"overwriting metric {clashes.pop()} of step {step} is refused")
        stored.update(values)
        if self._preempt_step is not None and step >= self._preempt_step:
            self._preempt_step = None
            self.preempt()

    def _show_to_searcher(self, values: Json) -> None:
        searcher = self.config["searcher"]
        for name in (searcher["metric"], searcher["time_metric"]) if "time_metric" in searcher else ():
            if type(values.get(name)) not in (int, float):
                self.experiment_error = f"ASHA needs the number {name} in every validation"
                raise Refusal(400, self.experiment_error)

    def _exit_early(self, request: Request) -> None:
        if request.body["reason"] != "EXITED_REASON_INVALID_HP" or self.early_exit:
            raise Refusal(400, "this early exit is unknown or not the first")
        self.early_exit = request.body["reason"]

    def _run_metadata(self, request: Request) -> Json:
        if request.method == "POST":
            self.metadata = request.body["metadata"]
        return {"metadata": self.metadata}

    def _best(self, _: Request) -> Json:
        searcher = self.config["searcher"]
        reported = (row.get(searcher.get("metric")) for row in self.metrics("validation"))
        values = [value for value in reported if isinstance(value, int | float)]
        if not values:
            raise Refusal(404, "no validation yet")
        return {"metric": min(values) if searcher.get("smaller_is_better", True) else max(values)}

    def _add_checkpoint(self, request: Request) -> None:
        if "steps_completed" not in request.body["metadata"]:
            raise Refusal(400, "a checkpoint's metadata needs steps_completed")
        if request.body["metadata"]["steps_completed"] > _LARGEST_INT32:
            raise Refusal(400, "a checkpoint's steps_completed must be an int32")
        if request.body["uuid"] in self.checkpoints:
            raise Refusal(500, "duplicate checkpoint id")
        self.checkpoints[request.body["uuid"]] = dict(request.body)

    def _checkpoint(self, uuid: str) -> Json:
        if uuid not in self.checkpoints:
            raise Refusal(404, f"checkpoint {uuid} is unknown")
        return self.checkpoints[uuid]

    def _patch_checkpoints(self, request: Request) -> None:
        patches = [
            (self._checkpoint(each["uuid"]), each["resources"]) for each in request.body["checkpoints"]
        ]
        for checkpoint, resources in patches:
            left = {path: str(size) for path, size in resources["resources"].items()}
            if left != checkpoint["resources"]:
                checkpoint.update(
                    resources=left, state="STATE_PARTIALLY_DELETED" if left else "STATE_DELETED"
                )

    def _list_checkpoints(self, request: Request) -> Json:
        listed = list(self.checkpoints.values())
        newest_first = request.query.get("orderBy") == "ORDER_BY_DESC"
        return {"checkpoints": listed[::-1] if newest_first else listed, "pagination": {"total": len(listed)}}

    def _add_source(self, request: Request) -> Json:
        self.sources.append(source := request.body["trialSourceInfo"])
        return {"trialId": source["trialId"], "checkpointUuid": source["checkpointUuid"]}

    def _next_operation(self, _: Request) -> Json:
        operation = {"validateAfter": {"length": str(self.operations[0])}} if self.operations else None
        return {"op": operation, "completed": operation is None}

    def _complete_operation(self, request: Request) -> None:
        if not self.operations or int(request.body["op"]["length"]) != self.operations[0]:
            raise Refusal(400, "this operation is not the current one")
        self.operations.pop(0)
        self.searcher_metrics.append(request.body["searcherMetric"])
