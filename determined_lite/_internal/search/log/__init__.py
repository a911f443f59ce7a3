"""The entries of an experiment's log, and their replay."""
