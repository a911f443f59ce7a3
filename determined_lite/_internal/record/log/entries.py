"""The entries of a run's log. `record/run_log.py` writes them, and `run_state.py` replays them."""

from typing import Any, Literal, TypedDict

# "state" checkpoints are made by save(); "files" ones by store_path() and upload().
Kind = Literal["files", "state"]


class Hold(TypedDict):
    holder: dict[str, Any]
    lease: float


class Attempt(Hold):
    """An attempt begins. `base` is the checkpoint that it continues from."""

    type: Literal["attempt"]
    base: str | None
    about: dict[str, Any]


class About(TypedDict):
    type: Literal["about"]
    about: dict[str, Any]


class Base(TypedDict):
    """The attempt continues from another checkpoint than it expected to, or from none."""

    type: Literal["base"]
    attempt: int
    base: str | None


class Stop(TypedDict):
    type: Literal["stop"]
    attempt: int


class End(TypedDict):
    type: Literal["end"]
    attempt: int
    end: dict[str, Any]


class Metadata(TypedDict):
    type: Literal["metadata"]
    metadata: dict[str, Any]


class Intent(TypedDict):
    """A save begins. If it never commits, this entry tells the next attempt what to remove."""

    type: Literal["intent"]
    attempt: int
    uuid: str


class Health(TypedDict, total=False):
    """A commit has only those of these fields that apply."""

    unhealthy: str
    suspect: bool
    good_step: int | None


class _Recovered(TypedDict, total=False):
    by: int  # the later attempt that uploaded the save from the local disks


class Commit(Health, _Recovered):
    type: Literal["commit"]
    attempt: int
    uuid: str
    kind: Kind
    position: int
    step: int | None
    steps_completed: int | None
    size: int
    validation: dict[str, float]


class Score(TypedDict):
    type: Literal["score"]
    uuid: str
    validation: dict[str, float]


class OutsideScore(Score):
    """A score that no attempt reported. Earlier releases read it as any other score."""

    evaluator: str
    metrics: dict[str, float]  # the part of `validation` that this report gave


class Damaged(TypedDict):
    type: Literal["damaged"]
    uuid: str


class Trim(TypedDict):
    type: Literal["trim"]
    uuid: str
    size: int


class Pins(TypedDict):
    type: Literal["pins"]
    uuid: str
    pins: list[str]


class Abandon(TypedDict):
    """These saves can never be committed."""

    type: Literal["abandon"]
    uuids: list[str]


class Delete(TypedDict):
    type: Literal["delete"]
    uuids: list[str]


class Purged(TypedDict):
    """The files of these deleted checkpoints are gone."""

    type: Literal["purged"]
    uuids: list[str]


class Divergence(TypedDict):
    """What the guard adds to its rewind."""

    reached: int  # the step at which it stopped the run
    tries: int  # how often in a row it has now tripped
    gave_up: bool
    skips: dict[str, list[int]]  # for each loader, the first batch to skip and the one after the last


class Rewind(TypedDict):
    """This checkpoint becomes the resume point, and all that does not lead up to it is set aside."""

    type: Literal["rewind"]
    uuid: str | None  # None for the run's beginning
    reason: str | None
    divergence: Divergence | None


class Remove(TypedDict):
    type: Literal["remove"]
    about: dict[str, Any]


class Clearing(TypedDict):
    """Names the process that may delete a removed run's folders.

    Repeating the entry renews its lease, and None releases it.
    """

    type: Literal["clearing"]
    by: Hold | None


class Removed(TypedDict):
    type: Literal["removed"]


AttemptChange = Attempt | About | Base | Stop | End | Metadata
CheckpointChange = Intent | Commit | Score | Damaged | Trim | Pins | Abandon | Delete | Purged
RunEntry = AttemptChange | CheckpointChange | Rewind | Remove | Clearing | Removed


# The format that introduced each type of entry, where that is not the first.
FORMATS: dict[str, int] = {
    "rewind": 2,
}
