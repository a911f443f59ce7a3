"""Saves the metrics that a Lightning checkpoint leaves out. Schedulers and callbacks decide by them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torchmetrics

from determined_lite._internal.state.training import metrics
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
            key: {name: getattr(result, name) for name in result._defaults}
            for key, result in self._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        return {
            "latest": {name: dict(getattr(connector, name)) for name in _LATEST},
            "sums": {**self._saved_sums, **sums},
            "objects": {name: metrics.running_values(owner) for name, owner in self._owners().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _LATEST:
            getattr(self._trainer._logger_connector, name).update(state["latest"][name])
        self._saved_sums = state["sums"]
        for name, owner in self._owners().items():
            metrics.restore(owner, state["objects"].get(name, {}))

    def _continue_sum(self, original: Callable[..., None], key: str, *rest: Any, **named: Any) -> None:
        """Lightning makes the sum behind `log(on_epoch=True)` only at the first such call."""
        if self._saved_sums and key in self._saved_sums:
            for name, value in self._saved_sums.pop(key).items():
                setattr(self._results[key], name, value)
        original(key, *rest, **named)

    def _owners(self) -> dict[str, Any]:
        """The modules that may hold torchmetrics objects."""
        owners = {"model": self._trainer.lightning_module}
        for callback in self._trainer.callbacks:
            for name, value in vars(callback).items():
                if isinstance(value, torchmetrics.Metric | torchmetrics.MetricCollection):
                    owners[f"{callback.state_key}.{name}"] = value
        return owners
