"""Interruptions that `det-lite check-resume` asks for. Each happens at a chosen call, to be repeatable."""

import json
import os
import pathlib
from typing import NamedTuple

VARIABLE = "DET_LITE_REHEARSAL"


class Calls(NamedTuple):
    """A number for each kind of call that can be interrupted. Calls count from 1 in each attempt."""

    should_preempt: int = 0  # from this call on, the answer is true
    is_due: int = 0  # only at this call is the answer true
    checkpoint: int = 0  # the chief is killed as it begins this one


class FaultInjection(NamedTuple):
    folder: str
    targets: Calls

    @classmethod
    def received(cls) -> "FaultInjection":
        folder, targets = json.loads(os.environ[VARIABLE])
        return cls(folder, Calls(*targets))

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}

    def note_calls(self, kind: str, count: int) -> None:
        pathlib.Path(self.folder, f"{kind}.count").write_text(str(count))

    def take_calls(self) -> Calls:
        """How many calls the chief of the last attempt made."""
        counts = {}
        for path in pathlib.Path(self.folder).glob("*.count"):
            counts[path.stem] = int(path.read_text() or 0)
            path.unlink()
        return Calls(**counts)
