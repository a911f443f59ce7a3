"""Resumes a trainer's optimizers as `resume()` does: by parameter name, and with the script's changes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from determined_lite import core, errors
from determined_lite._internal.state.training import ddp, names, settings
from determined_lite.integrations import _settings

logger = logging.getLogger(__name__)


class Optimizers:
    """Make this when the trainer has built them, before it loads or changes anything."""

    def __init__(
        self, context: core.Context, model: Any, optimizers: Sequence[Any], schedulers: Sequence[Any]
    ) -> None:
        self._context = context
        self.parameters = names.parameters_in({"model": model})
        self._optimizers, self._schedulers = _named("optimizer", optimizers), _named("scheduler", schedulers)
        self._built = settings.Built({**self._optimizers, **self._schedulers}, context._backend.hparams)
        self.described = _settings.of_optimizers(optimizers, schedulers)
        # Such as GreedyLR, which is no torch scheduler.
        self._others = {
            name: {key: value for key, value in each.state_dict().items() if _is_setting(key, value)}
            for name, each in self._schedulers.items()
            if hasattr(each, "state_dict") and not settings.has_settings(each)
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "settings": self._built.record,
            "other_schedulers": self._others,
            "names": [names.of_optimizer(each, self.parameters) for each in self._optimizers.values()],
            "buckets": ddp.describe(self.parameters),
        }

    def reordered(self, index: int, state: Any, saved: Mapping[str, Any]) -> Any:
        """The saved `state` of the optimizer at `index`, with its parameters in today's order."""
        optimizers = list(self._optimizers.values())
        if index >= min(len(optimizers), len(saved.get("names", ()))):
            return state
        then, now = saved["names"][index], names.of_optimizer(optimizers[index], self.parameters)
        if then == now:
            return state
        is_renamed = any(name not in self.parameters for group in then for name in group)
        if names.match(then, now) is None and not is_renamed:
            raise errors.StateMismatch(
                "The optimizer now trains other parameters than the checkpoint's did. Build it as before, or "
                "start a new run and take only the weights with warm_start."
            )
        return names.reordered(state, then, now)

    def after_loading(self, saved: Mapping[str, Any], *, has_schedulers: bool = True) -> None:
        """All ranks call this. `has_schedulers` is false if a callback has replaced the script's."""
        ddp.restore(self.parameters, self._context.distributed.broadcast(saved.get("buckets", {})))
        # Checkpoints of earlier releases do not say how the script had built these objects.
        changed = self._context._backend.changed_hparams
        unknown = {name: None for name in self._built.record if self._built.may_follow(name, changed)}
        earlier = saved.get("settings", unknown)
        built = self._built if has_schedulers else settings.Built(self._optimizers)
        lines = [built.apply(earlier)]
        for name, then in saved.get("other_schedulers", {}).items():
            for key, value in self._others.get(name, {}).items():
                if then.get(key, value) != value:
                    setattr(self._schedulers[name], key, value)
                    lines.append(f"The {name}'s changed {key} takes effect: {then[key]!r} -> {value!r}.")
        if any(lines) and self._context.distributed.rank == 0:
            logger.warning("%s", " ".join(filter(None, lines)))


def _named(kind: str, objects: Sequence[Any]) -> dict[str, Any]:
    return {f"{kind} {number}" if number > 1 else kind: each for number, each in enumerate(objects, 1)}


def _is_setting(key: str, value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return not key.startswith("_") and all(type(item) in (bool, int, float, str) for item in items)
