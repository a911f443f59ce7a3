"""What differs between two runs, or between the attempts that made two checkpoints."""

import logging
import shlex
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.record.provenance import read_provenance
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.hparams import Changes, differences
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import secrets
from determined_lite._internal.util.values import flattened

logger = logging.getLogger(__name__)


class Side(NamedTuple):
    log: RunLog
    attempt: int
    provenance: dict[str, Any] | None

    @classmethod
    def find(cls, store: ObjectStore, typed: str) -> "Side":
        """A run means its last attempt that has a provenance, and a checkpoint the attempt that made it."""
        try:
            log = names.find_run(store, typed)[1]
            numbers = list(range(len(log.state.attempts), 0, -1))
        except errors.RunNotFound as no_run:
            try:
                store, manifest = names.locate(Catalog(store), typed, whole=False)
            except errors.CheckpointNotFound:
                if "@" in typed:
                    raise
                raise no_run from None
            if manifest.run is None:
                raise errors.Error(f"Checkpoint {manifest.uuid} belongs to no run.") from None
            log = names.find_run(store, manifest.run, whole=True)[1]
            numbers = [log.state.checkpoints[manifest.uuid].attempt]
        for number in numbers:
            try:
                if provenance := read_provenance(log.store, log.name, number):
                    return cls(log, number, provenance)
            except errors.RecordCorrupt as error:
                logger.warning("%s", error)
        return cls(log, numbers[0], None)

    def hparams(self) -> dict[str, Any]:
        hparams = (self.provenance or {}).get("hparams", self.log.state.about["hparams"])
        return flattened(secrets.mask(hparams))  # The first release masked less.

    def code(self) -> dict[str, Any]:
        assert self.provenance
        git = self.provenance["git"] or {}
        return {
            "command": shlex.join(secrets.mask_arguments(self.provenance["command"])),
            "directory": self.provenance["directory"],
            **{
                f"git.{name}": git[name]
                for name in ("commit", "branch", "dirty")
                if git.get(name) is not None
            },
        }

    def environment(self) -> dict[str, Any]:
        assert self.provenance
        known = self.provenance
        fields = ("python", "determined_lite", "system", "host")
        return {
            **{name: known[name] for name in fields},
            **{f"packages.{name}": version for name, version in known["packages"].items()},
        }


class Diff(NamedTuple):
    """A change maps a name to its two values. Code and environment are None if a side lacks them."""

    hparams: Changes
    settings: Changes  # the seed and the number of ranks
    code: Changes | None
    environment: Changes | None


def diff(first: Side, second: Side) -> Diff:
    hparams = differences(first.hparams(), second.hparams())
    settings = differences(*({"seed": side.log.state.about["seed"]} for side in (first, second)))
    if not (first.provenance and second.provenance):
        return Diff(hparams, settings, None, None)
    if "ranks" in first.provenance and "ranks" in second.provenance:
        settings |= differences({"ranks": first.provenance["ranks"]}, {"ranks": second.provenance["ranks"]})
    code = differences(first.code(), second.code())
    return Diff(hparams, settings, code, differences(first.environment(), second.environment()))
