"""The chief's part in starting a run as a fork."""

import os

from determined_lite import errors
from determined_lite._internal.backends.base import Options
from determined_lite._internal.backends.supervision import FORK_VARIABLE, LaunchConfig
from determined_lite._internal.checkpoint.fork import Parent, parent_to_copy
from determined_lite._internal.record.forks import Fork
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.claim import Claim
from determined_lite._internal.record.runs.hparams import Changes, describe, differences
from determined_lite._internal.stopping.permanent import permanent
from determined_lite._internal.storage.store import ObjectStore

_variables_used: set[str] = set()


class Request:
    """The checkpoint that this call of `core.init()` is asked to fork, if any."""

    def __init__(self, store: ObjectStore, options: Options, config: LaunchConfig | None) -> None:
        # The variable is for the command's first run. A later one, such as an evaluation, is no fork.
        variable = os.environ.get(FORK_VARIABLE)
        is_later = bool(config and config.read_reports().attempts)
        if variable:
            self.name = None if is_later or variable in _variables_used else variable
        elif config and not is_later and config.read_continuation():
            self.name = None  # The run exists, and may be a fork of the one that the script's `fork=` made.
        else:
            self.name = options.fork
        self.parent: Parent | None = None  # what has yet to be copied
        self._store = store

    def check(self, run: str, log: RunLog) -> None:
        """Raise before an attempt begins, unless the run is that fork or can become it."""
        try:
            self.parent = parent_to_copy(self._store, self.name, run, log.state)
        except (errors.CheckpointNotFound, ValueError) as error:
            raise permanent(error) from None
        if self.name and self.name == os.environ.get(FORK_VARIABLE):
            _variables_used.add(self.name)


def origin(claim: Claim, base: str | None) -> tuple[str, Changes]:
    """Words for the start-up line, and the hparams that have changed since the checkpoint `base`."""
    fork = Fork.of(claim.log.state)
    if fork is None or base not in (fork.copies or {}).values():
        return "", claim.changed_hparams
    changes = differences(fork.hparams, claim.log.state.about["hparams"])
    changed = f", with changed hparams ({describe(changes)})" if changes else ""
    return f", a copy of {fork.run}@{fork.step}{changed}", changes
