"""Committing, resuming, reading, retaining and deleting checkpoints."""
