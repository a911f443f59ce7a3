"""Helpers for naming TensorBoard files."""

from determined_lite._internal.tensorboard.paths import get_rank_aware_path as get_rank_aware_path
