"""Runs in a script that `det-lite continue` has started, and gives it the stored hparams and length."""

import dataclasses
import enum
import os
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.backends.base import Options
from determined_lite._internal.backends.reads import WatchedTrialInfo
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.runs.hparams import ABSENT, describe, differences, for_record, merge
from determined_lite._internal.schedulers import torchrun
from determined_lite._internal.search.searchers.asha import STEP_NAMES
from determined_lite._internal.util import secrets
from determined_lite._internal.util.cluster_info import ClusterInfo


class Continuation(NamedTuple):
    """What `det-lite continue` tells the script. It can hold secrets, so it never passes through storage."""

    run: str  # the run whose settings these are
    stored: dict[str, Any]  # its hparams, as its record has them
    overrides: dict[str, Any]
    reads_hparams: bool  # whether the script is known to take its hparams from us
    max_length: tuple[str | None, int] | None
    stop_at: tuple[str, int] | None  # the validation metric and value at which a search stopped its trials
    experiment: str | None  # the search that the run comes from
    config: dict[str, Any]  # that search's config

    @classmethod
    def received(cls, config: LaunchConfig | None) -> "Continuation | None":
        fields = config.read_continuation() if config else None
        return None if fields is None else cls(**fields)

    def overridden(self, options: Options) -> Options:
        own = options.hparams
        if self.reads_hparams:
            kept = _without(self.stored, self.overrides)
            hparams = _restored(
                self.run, _restored(self.run, own, for_record(own), kept), ABSENT, self.overrides
            )
        else:
            hparams = own
            self._check_own_hparams(own)
        return options._replace(
            hparams=hparams,
            allow_changed_hparams=True,
            resume="take_over" if options.resume == "take_over" else "auto",
            max_length=self._length(options.max_length),
        )

    def _length(self, own: tuple[str | None, int] | None) -> tuple[str | None, int] | None:
        if self.max_length is None:
            return own
        unit, length = self.max_length
        return unit or (own[0] if own else None), length

    def _check_own_hparams(self, own: dict[str, Any]) -> None:
        changes = differences(merge(self.stored, for_record(self.overrides)), for_record(own))
        if edited := {key: pair for key, pair in changes.items() if pair[0] is not ABSENT}:
            raise errors.HparamsChanged(
                f"Run {self.run!r} cannot be continued as it was: the script has other hparams now "
                f"({describe(edited)}), and does not take them from ctx.hparams. Restore them, or have it "
                "read ctx.hparams."
            )

    def about(self) -> dict[str, Any]:
        """What the next `det-lite continue` of this run needs to know."""
        fields = {"max_length": self.max_length, "stop_at": self.stop_at, "experiment": self.experiment}
        return {"continued": fields}

    def described(self, info: ClusterInfo, hparams: dict[str, Any]) -> ClusterInfo:
        trial = WatchedTrialInfo(
            info.trial.trial_id,
            info.trial.experiment_id,
            info.trial.trial_seed,
            hparams,
            self.config,
            info.trial._steps_completed,
            info.attempt,
        )
        slots = self.config.get("resources", {}).get("slots_per_trial", 1)
        if slots > 1 and not torchrun.is_running(os.environ):  # The script starts its own ranks.
            info = dataclasses.replace(info, slot_ids=list(range(slots)), container_slot_counts=[slots])
        return dataclasses.replace(info, user_data=self.config.get("data") or {}, _trial=trial)

    def is_at_end(self, validation: MetricRow) -> bool:
        """Whether the search would have stopped the trial here. Such a script may have no end of its own."""
        if self.stop_at is None:
            return False
        metric, limit = self.stop_at
        time = validation.metrics.get(metric, validation.steps_completed if metric in STEP_NAMES else None)
        return isinstance(time, int | float) and time >= limit


def _without(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without(value, overrides[key]) if key in overrides else value
        for key, value in stored.items()
        if key not in overrides or (isinstance(value, dict) and isinstance(overrides[key], dict))
    }


def _restored(run: str, own: Any, recorded: Any, stored: Any, name: str = "") -> Any:
    """Return `stored`, in the types of the script's `own` value, which the record would show as `recorded`.

    The record has no secrets and only describes objects, so the script's value stays wherever it agrees.
    """
    if own is not ABSENT and not differences({"": stored}, {"": recorded}):
        return own
    if isinstance(stored, dict) and (own is ABSENT or isinstance(own, Mapping)):
        restored = dict(own) if isinstance(own, Mapping) else {}
        keys = {str(key): key for key in restored}
        for text, value in stored.items():
            key = keys.get(text, text)
            known = recorded.get(text, ABSENT) if isinstance(recorded, dict) else ABSENT
            restored[key] = _restored(run, restored.get(key, ABSENT), known, value, f"{name}.{text}")
        return restored
    if secrets.MASK in repr(stored):
        problem = "holds a secret, which was not stored"
    elif isinstance(own, pathlib.PurePath | enum.Enum) and stored is not None:
        return type(own)(stored)
    elif isinstance(own, tuple | set | frozenset) and isinstance(stored, list):
        return tuple(stored) if isinstance(own, tuple) else type(own)(stored)
    elif own is ABSENT or own is None or isinstance(own, str | int | float | list | tuple | Mapping):
        return stored
    else:
        problem = f"was {stored!r:.100}, which cannot be built from the record"
    raise errors.HparamsChanged(
        f"The hparam {name[1:]} of run {run!r} {problem}. Have the script give it that value again."
    )
