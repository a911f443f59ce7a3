"""Starting training commands: the supervisor, and the schedulers that it runs under."""

from determined_lite._internal.launch.slurm_submit import SlurmJob as SlurmJob, slurm as slurm
