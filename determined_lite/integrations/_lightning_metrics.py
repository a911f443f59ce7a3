"""Saves the metrics that a Lightning checkpoint leaves out. Schedulers and callbacks decide by them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torchmetrics

from determined_lite.integrations._wrapping import wrapped

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        self._saved_sums: dict[str, dict[str, Any]] = {}

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with wrapped(self._results, "update_metrics", self._continue_sum):
            yield

    def end_epoch(self) -> None:
        self._saved_sums = {}

    def state_dict(self) -> dict[str, Any]:
        connector = self._trainer._logger_connector
        sums = {
            key: _values(result)
            for key, result in self._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        return {
            "latest": {name: dict(getattr(connector, name)) for name in _LATEST},
            "sums": {**self._saved_sums, **sums},
            "objects": {name: _values(metric) for name, metric in self._objects()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _LATEST:
            getattr(self._trainer._logger_connector, name).update(state["latest"][name])
        self._saved_sums = state["sums"]
        for name, metric in self._objects():
            _set_values(metric, state["objects"].get(name, {}))

    def _continue_sum(self, original: Callable[..., None], key: str, *rest: Any, **named: Any) -> None:
        """Lightning makes the sum behind `log(on_epoch=True)` only at the first such call."""
        if self._saved_sums and key in self._saved_sums:
            _set_values(self._results[key], self._saved_sums.pop(key))
        original(key, *rest, **named)

    def _objects(self) -> Iterator[tuple[str, torchmetrics.Metric]]:
        owners = {"model": self._trainer.lightning_module}
        for callback in self._trainer.callbacks:
            for name, value in vars(callback).items():
                if isinstance(value, torchmetrics.Metric | torchmetrics.MetricCollection):
                    owners[f"{callback.state_key}.{name}"] = value
        for prefix, owner in owners.items():
            for name, module in owner.named_modules(prefix=prefix):
                if isinstance(module, torchmetrics.Metric):
                    yield name, module


def _values(metric: Any) -> dict[str, Any]:
    """A metric's `state_dict()` is empty by default."""
    names = (*metric._defaults, "_update_count", "_num_vals_seen")
    return {name: getattr(metric, name) for name in names if hasattr(metric, name)}


def _set_values(metric: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(metric, name, value)
    metric._computed = None
