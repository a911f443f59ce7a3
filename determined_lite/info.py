"""What a training process knows about the task that it runs in."""

from determined_lite._internal.backends.standalone import supervised as _supervised
from determined_lite._internal.schedulers import determined as _determined
from determined_lite._internal.util.cluster_info import ClusterInfo as ClusterInfo, TrialInfo as TrialInfo


def get_cluster_info() -> ClusterInfo | None:
    """The task's description if a launcher or a cluster provides one, else None. `ctx.info` is always set."""
    task = _determined.find_task()
    if (task is None or task.trial is None) and (info := _supervised.cluster_info()):
        return info
    return None if task is None else _determined.describe_task(task)
