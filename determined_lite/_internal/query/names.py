"""Moved to `checkpoint/names.py`."""

from determined_lite._internal.checkpoint.names import find_run as find_run
