"""Which run a process belongs to, and which process holds a run."""
