"""Helpers for naming TensorBoard files."""

import pathlib
import re

# Profilers name their files after the host, which several ranks share.
_PROFILER_SUFFIX = re.compile(
    r"(?:(?:\.\d+)?\.pt\.trace\.json(?:\.gz)?|\.trace\.json(?:\.gz)?|\.memory_profile\.json\.gz"
    r"|\.(?:input_pipeline|kernel_stats|overview_page|tensorflow_stats|xplane)\.pb)$"
)


def get_rank_aware_path(path: pathlib.Path, rank: int) -> pathlib.Path:
    """Put `#<rank>` after the host in a profiler's file name. Other paths are returned as they are."""
    suffix = _PROFILER_SUFFIX.search(path.name)
    if suffix is None:
        return path
    return path.with_name(f"{path.name[: suffix.start()]}#{rank}{suffix.group()}")
