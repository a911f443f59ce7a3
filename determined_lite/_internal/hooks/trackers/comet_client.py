"""The calls to the Comet library. Only a `ClientProcess` and the uploader import this."""

import csv
import io
import itertools
import pathlib
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import comet_ml

from determined_lite._internal.hooks import client_process
from determined_lite._internal.hooks.client_process import Row
from determined_lite._internal.hooks.trackers import media
from determined_lite._internal.hooks.trackers.thinning import Thinning, Value
from determined_lite._internal.media import items

if TYPE_CHECKING:
    from determined_lite._internal.hooks.sidecar import Sidecar

# Comet takes 12,000 values a minute from an online experiment. Its client queues the excess without limit.
_VALUES_PER_SECOND, _BURST = 100, 5000


class Client:
    def __init__(self, sidecar: "Sidecar") -> None:
        self._sidecar = sidecar
        self._thinning = Thinning(_VALUES_PER_SECOND, _BURST, time.monotonic())

    def start(
        self,
        id: str,
        owner: str | None,
        project: str | None,
        name: str,
        config: dict[str, Any],
        arguments: list[str],
    ) -> None:
        folder = self._sidecar.folder
        assert folder is not None
        # Automatic logging is off, because it would describe this process and not the trainer.
        settings = comet_ml.ExperimentConfig(
            name=name,
            offline_directory=str(folder / client_process.OUTPUT),
            log_code=False,
            log_graph=False,
            parse_args=False,
            auto_output_logging=False,  # type: ignore[arg-type]
            log_git_metadata=False,  # It would send the remote's URL with any token in it.
            log_git_patch=False,
            display_summary_level=0,
        )
        self._experiment = comet_ml.start(
            experiment_key=id,
            workspace=owner,
            project_name=project,
            mode="get_or_create",
            online=not self._sidecar.offline,
            experiment_config=settings,
        )
        if not self._sidecar.offline:
            if not self._experiment.alive:  # Comet only logs this, and then discards everything
                raise ConnectionError("Comet's server cannot be reached, or refused the API key")
            (folder / client_process.ONLINE).touch()
            self._sidecar.reply(url=self._experiment.url)
            self._sidecar.backlog = self._backlog
        self._experiment.log_parameters(dict(_flattened(config)))
        self.configure({"command": " ".join(arguments)})

    def configure(self, config: dict[str, Any]) -> None:
        self._experiment.log_others(config)

    def log(self, step: int, values: dict[str, Any]) -> None:
        flat = [Value(name, step, value) for name, value in _flattened(values) if value is not None]
        found = [each for each in flat if not media.is_media(each[2])]
        self._send(found if self._sidecar.offline else self._thinning.admit(found, time.monotonic()))
        for name, _, value in flat:
            if media.is_media(value):
                self._send_media(name, step, value)

    def finish(self, outcome: str) -> None:
        self._send(self._thinning.rest())
        self.configure({"outcome": outcome})
        self._experiment.end()

    def _send(self, values: Iterable[Value]) -> None:
        for name, step, value in values:
            self._experiment.log_metric(name, value, step=step)

    def _send_media(self, name: str, step: int, value: dict[str, str]) -> None:
        assert self._sidecar.folder is not None
        kind, content = media.read(self._sidecar.folder, value)
        experiment: Any = self._experiment
        if kind == items.IMAGE:
            experiment.log_image(content, name=name, step=step)
        elif kind == items.TEXT:
            experiment.log_text(content["text"], step=step, metadata={"name": name})
        elif kind == items.TABLE:
            # Comet's log_table() takes no step, and spreads a list over several columns.
            table = io.StringIO()
            csv.writer(table).writerows([content["columns"], *content["rows"]])
            data = table.getvalue().encode(errors="backslashreplace")
            experiment.log_asset_data(data, name=f"{name}.csv", step=step)
        else:  # Comet has bins of its own, so it gets the middle of each of ours.
            middles = [low / 2 + high / 2 for low, high in itertools.pairwise(content["edges"])]
            histogram: Any = comet_ml.Histogram()  # type: ignore[no-untyped-call]
            histogram.add(middles, counts=content["counts"])
            experiment.log_histogram_3d(histogram, name=name, step=step)

    def _backlog(self) -> int:
        streamer: Any = self._experiment.streamer
        return int(streamer.online_streamer._get_remaining_messages())


def unsent(folder: pathlib.Path, start: dict[str, Any], rows: list[Row]) -> list[Row]:
    """Leave out the values that the service has. Comet uploads them in no fixed order."""
    experiment = comet_ml.API(cache=False).get_experiment_by_key(start["id"])  # type: ignore[no-untyped-call]
    stored = {
        (each["metricName"], each["step"], _as_text(each["metricValue"]))
        for each in (experiment.get_metrics() if experiment else ())
    }

    def missing(step: int, values: dict[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in _flattened(values) if (name, step, _as_text(each)) not in stored}

    return [(step, missing(step, values)) for step, values in rows]


def _as_text(value: Any) -> str:
    """Comet returns every value as text, and may write 1 as 1.0."""
    try:
        return str(float(value))
    except (TypeError, ValueError, OverflowError):
        return str(value)


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and not media.is_media(value):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
