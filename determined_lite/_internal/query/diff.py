"""What differs between two runs, or between the attempts that made two checkpoints."""

import difflib
import logging
import shlex
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.maintenance.code import attempt_of
from determined_lite._internal.record.provenance import read_provenance
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.hparams import Changes, differences
from determined_lite._internal.record.runs.trainer import recorded
from determined_lite._internal.record.source.stored import Source, read_source_of
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import secrets
from determined_lite._internal.util.values import flattened

logger = logging.getLogger(__name__)


class Side(NamedTuple):
    log: RunLog
    attempt: int
    provenance: dict[str, Any] | None
    source: Source | None

    @classmethod
    def find(cls, store: ObjectStore, typed: str) -> "Side":
        log, attempt = attempt_of(store, typed)
        provenance = source = None
        try:
            provenance = read_provenance(log.store, log.name, attempt)
            source = read_source_of(log.store, log.name, attempt)
        except errors.RecordCorrupt as error:
            logger.warning("%s", error)
        return cls(log, attempt, provenance, source)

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
    """A change maps a name to its two values. What a side did not store is None."""

    hparams: Changes
    trainer: Changes | None  # None if neither side has a trainer
    settings: Changes  # the seed and the number of ranks
    code: Changes | None
    environment: Changes | None
    files: dict[str, str] | None  # a unified diff for each source file that differs


def diff(first: Side, second: Side) -> Diff:
    hparams = differences(first.hparams(), second.hparams())
    ours, theirs = (recorded(side.log.state, side.attempt) for side in (first, second))
    trainer = differences(ours, theirs) if ours or theirs else None
    settings = differences({"seed": first.log.state.about["seed"]}, {"seed": second.log.state.about["seed"]})
    files = _changed_files(first.source, second.source) if first.source and second.source else None
    if not (first.provenance and second.provenance):
        return Diff(hparams, trainer, settings, None, None, files)
    if "ranks" in first.provenance and "ranks" in second.provenance:
        settings |= differences({"ranks": first.provenance["ranks"]}, {"ranks": second.provenance["ranks"]})
    code = differences(first.code(), second.code())
    return Diff(
        hparams, trainer, settings, code, differences(first.environment(), second.environment()), files
    )


def _changed_files(first: Source, second: Source) -> dict[str, str]:
    found = {}
    for path in sorted(first.files.keys() | second.files.keys()):
        if first.files.get(path) == second.files.get(path):
            continue
        if reason := first.left_out.get(path) or second.left_out.get(path):
            found[path] = f"{path} is not compared, because one attempt left it out: {reason}\n"
            continue
        sides = (("a", first.files), ("b", second.files))
        old, new = (f"{side}/{path}" if path in files else "/dev/null" for side, files in sides)
        before, after = (_lines(files.get(path, b"")) for _, files in sides)
        found[path] = "".join(difflib.unified_diff(before, after, old, new)) or f"--- {old}\n+++ {new}\n"
    return found


def _lines(content: bytes) -> list[str]:
    *whole, last = content.decode(errors="backslashreplace").split("\n")
    return [f"{line}\n" for line in whole] + [f"{last}\n\\ No newline at end of file\n"] * bool(last)
