"""One pass over a trial's validation data."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from determined_lite._internal.stopping.progress import note_progress
from determined_lite.pytorch import _reducers
from determined_lite.pytorch._batches import length_of, torch_loader
from determined_lite.pytorch._callback import PyTorchCallback, overrides
from determined_lite.pytorch._context import PyTorchTrialContext
from determined_lite.pytorch._models import without_buffer_sync
from determined_lite.pytorch._reducers import Metrics
from determined_lite.pytorch._trial import PyTorchTrial


class Validation:
    def __init__(
        self, trial: PyTorchTrial, context: PyTorchTrialContext, callbacks: Sequence[PyTorchCallback]
    ) -> None:
        self._trial, self._context, self._callbacks = trial, context, callbacks
        self._by_batch = overrides(trial, PyTorchTrial, "evaluate_batch")
        share = {"num_replicas": context.distributed.size, "rank": context.distributed.rank}
        built = trial.build_validation_data_loader()
        self.loader = torch_loader(built, context, "validation", **(share if self._by_batch else {}))
        if self._by_batch and length_of(self.loader) == 0:
            raise self._empty()

    def start_persistent_workers(self) -> None:
        """Only their start draws a seed, and a resumed run has drawn that one before."""
        is_used = self._by_batch or self._context.distributed.rank == 0
        if is_used and getattr(self.loader, "persistent_workers", False):
            iter(self.loader)

    @torch.no_grad()
    def run(self, *, one_batch: bool) -> Metrics:
        """Return the metrics, on every rank."""
        context = self._context
        context.reset_reducers()
        for model in context.models:
            model.eval()
        for callback in self._callbacks:
            callback.on_validation_start()
        metrics = self._evaluate_batches(one_batch) if self._by_batch else self._evaluate_on_chief()
        metrics |= context.reduce_metrics(for_training=False)
        for callback in self._callbacks:
            callback.on_validation_end(metrics)
        return metrics

    def _evaluate_batches(self, one_batch: bool) -> Metrics:
        context, evaluate = self._context, self._trial.evaluate_batch
        takes_index = "batch_idx" in inspect.signature(evaluate).parameters
        for callback in self._callbacks:
            callback.on_validation_epoch_start()
        outputs = []
        for index, batch in enumerate(itertools.islice(self.loader, 1 if one_batch else None)):
            moved = context.to_device(batch) if context.experimental._moves_batches else batch
            output = evaluate(batch=moved, **({"batch_idx": index} if takes_index else {}))
            outputs.append(_checked(output, "evaluate_batch"))
            note_progress()  # A long validation is no hang.
        if not outputs:
            raise self._empty()
        for callback in self._callbacks:
            callback.on_validation_epoch_end(outputs)
        rules = self._trial.evaluation_reducer()
        return _reducers.reduce_validation(outputs, rules, context.distributed.allgather)

    def _evaluate_on_chief(self) -> Metrics:
        metrics = None
        if self._context.distributed.rank == 0:
            with without_buffer_sync(self._context.models):
                output = self._trial.evaluate_full_dataset(data_loader=self.loader)
            metrics = _checked(output, "evaluate_full_dataset")
        return dict(self._context.distributed.broadcast(metrics))

    def _empty(self) -> ValueError:
        return ValueError(
            f"The validation loader has no batch for rank {self._context.distributed.rank}. It needs "
            "at least one for each rank."
        )


def _checked(output: Any, method: str) -> Metrics:
    if not isinstance(output, dict):
        raise TypeError(f"{method}() must return a dict of metrics, not {output!r}.")
    return _reducers.to_numpy(output)
