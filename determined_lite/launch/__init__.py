"""Starting training commands: the supervisor, and the schedulers that it runs under."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from determined_lite.launch._slurm import SlurmJob, slurm

__all__ = ["SlurmJob", "slurm"]

if not TYPE_CHECKING:
    # On first use, because this package's modules also run as programs.
    def __getattr__(name: str) -> Any:
        if name in __all__:
            from determined_lite.launch import _slurm

            return getattr(_slurm, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
