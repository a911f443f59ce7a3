"""Job ids, time limits and rank layouts. Only this package reads Slurm's and Beaker's variables."""
