"""The process that starts a training command, stops it and restarts it."""
