"""Starting training commands: the supervisor, and the schedulers that it runs under."""

from typing import TYPE_CHECKING

from determined_lite import _lazy

if TYPE_CHECKING:
    from determined_lite.launch._slurm import SlurmJob, slurm
else:
    __getattr__, __dir__ = _lazy.exports(__name__, {"._slurm": ["SlurmJob", "slurm"]})

__all__ = ["SlurmJob", "slurm"]
