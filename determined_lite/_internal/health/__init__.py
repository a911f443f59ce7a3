"""Whether training has diverged: the health of each checkpoint, and the guard."""
