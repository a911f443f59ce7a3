"""What Slurm, Beaker, Determined and torchrun say about this job. Only this package reads their variables."""
