"""What a supervisor found when an attempt stopped making progress."""

import dataclasses
import datetime
import logging
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.log import checks, codec
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)

_SHAPE: checks.Shape = {
    "time": checks.is_time,
    "seconds": checks.is_number,
    "summary": checks.is_text,
    "behind": checks.list_of(checks.is_count),
    "stacks": checks.list_of(checks.having({"rank": checks.is_count, "text": checks.is_text})),
    "killed": checks.is_flag,
    "recovered": checks.is_flag,
}


@dataclasses.dataclass(frozen=True)
class Hang:
    """A time when no rank of an attempt made progress.

    Attributes:
        time: When the supervisor noticed it.
        seconds: How long the silence had lasted by then, or in all if the job recovered.
        summary: One sentence that says which ranks are behind.
        behind: The ranks that the others were waiting for. It is empty if none stands out.
        stacks: For each rank, the stacks of its threads and of its forked workers, with secrets masked.
        killed: Whether the supervisor ended the attempt for it.
        recovered: Whether the job went on by itself.
    """

    time: datetime.datetime
    seconds: float
    summary: str
    behind: list[int]
    stacks: dict[int, str]
    killed: bool
    recovered: bool = False


class Stacks(NamedTuple):
    ranks: list[int]  # those that have this text
    is_behind: bool
    text: str


def alike_stacks(hang: Hang) -> list[Stacks]:
    """Ranks with the same stacks share an entry, and those that are behind come first."""
    alike: dict[str, list[int]] = {}
    for rank in sorted(hang.stacks, key=lambda rank: rank not in hang.behind):
        alike.setdefault(hang.stacks[rank], []).append(rank)
    return [Stacks(ranks, ranks[0] in hang.behind, text) for text, ranks in alike.items()]


def _folder(run: str, attempt: int) -> str:
    return f"{layout.attempt(run, attempt)}/hangs"


def write_hang(store: ObjectStore, run: str, attempt: int, hang: Hang) -> None:
    """It replaces a record with the same time."""
    stacks = [{"rank": rank, "text": text} for rank, text in sorted(hang.stacks.items())]
    fields = {**dataclasses.asdict(hang), "time": hang.time.timestamp(), "stacks": stacks}
    store.put(f"{_folder(run, attempt)}/{hang.time:%Y%m%dT%H%M%S%f}.json", codec.encode(fields))


def read_hangs(store: ObjectStore, run: str, attempt: int) -> list[Hang]:
    """Oldest first."""
    names = sorted(name for name in store.list_names(_folder(run, attempt)) if name[:1].isdecimal())
    found = []
    for name in names:
        try:
            found.append(codec.read(store, f"{_folder(run, attempt)}/{name}", _SHAPE))
        except errors.RecordCorrupt as error:
            logger.warning("Leaving out a hang: %s", error)
    return [
        Hang(
            datetime.datetime.fromtimestamp(fields["time"], datetime.timezone.utc),
            fields["seconds"],
            fields["summary"],
            fields["behind"],
            {stack["rank"]: stack["text"] for stack in fields["stacks"]},
            fields["killed"],
            fields["recovered"],
        )
        for fields in found
        if fields
    ]
