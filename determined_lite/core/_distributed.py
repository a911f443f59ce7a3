"""`DistributedContext`: a rank's position in its job, and small collectives between ranks."""

import dataclasses
import json
import operator
import os
from typing import Any, TypeVar

from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.schedulers import rank_layout

T = TypeVar("T")


class DistributedContext:
    """This process's place among the ranks of a job, and collectives for Python objects.

    `core.init()` makes one by itself under torchrun and srun. With several ranks the constructor
    returns once all of them have called it.

    Every rank makes the same collective calls in the same order, and each call waits for all of them.
    If ranks make different calls they raise `CollectiveMismatch`; if one has failed or left, `RankFailed`.

    Args:
        rank: This process's number. Rank 0 is the chief.
        size: The number of processes.
        local_rank: This process's number on its machine.
        local_size: The number of processes on this machine.
        cross_rank: This machine's number.
        cross_size: The number of machines.
        chief_ip: The chief's address, for several machines. The default is `DET_CHIEF_IP`, then
            `MASTER_ADDR`, then the first node of the Slurm step.
        pub_port: Accepted for Determined's scripts, and ignored.
        pull_port: The chief's port, for several machines when no launcher provides one.
        port_offset: Added to `pull_port`. It tells apart jobs that nothing else does.
        force_tcp: Accepted for Determined's scripts, and ignored.

    Attributes:
        rank: This process's number.
        size: The number of processes.
        local_rank: This process's number on its machine.
        local_size: The number of processes on this machine.
        cross_rank: This machine's number.
        cross_size: The number of machines.

    Example:
        ```python
        losses = ctx.distributed.allgather(loss)
        mean = sum(losses) / ctx.distributed.size
        ```
    """

    def __init__(
        self,
        *,
        rank: int,
        size: int,
        local_rank: int,
        local_size: int,
        cross_rank: int,
        cross_size: int,
        chief_ip: str | None = None,
        pub_port: int = 12360,
        pull_port: int = 12376,
        port_offset: int = 0,
        force_tcp: bool = False,
    ) -> None:
        numbers = (rank, size, local_rank, local_size, cross_rank, cross_size)
        layout = rank_layout.Layout(*map(operator.index, numbers))
        self.rank, self.size = layout.rank, layout.size
        self.local_rank, self.local_size = layout.local_rank, layout.local_size
        self.cross_rank, self.cross_size = layout.cross_rank, layout.cross_size
        self._groups = ProcessGroups()
        if size > 1:
            from determined_lite._internal.ranks.connected import ConnectedGroups

            self._groups = ConnectedGroups(layout, chief_ip, pull_port + port_offset)

    @classmethod
    def from_torch_distributed(cls, chief_ip: str | None = None) -> "DistributedContext":
        """Read torchrun's variables. Every rank calls this."""
        return cls._from_layout(rank_layout.read_layout(os.environ, rank_layout.TORCHRUN_NAMES), chief_ip)

    @classmethod
    def from_deepspeed(cls, chief_ip: str | None = None) -> "DistributedContext":
        """Read the DeepSpeed launcher's variables. Every rank calls this."""
        return cls._from_layout(rank_layout.read_layout(os.environ, rank_layout.DEEPSPEED_NAMES), chief_ip)

    @classmethod
    def from_horovod(cls, hvd: Any, chief_ip: str | None = None) -> "DistributedContext":
        """Ask an initialised Horovod module, such as `horovod.torch`. Every rank calls this."""
        layout = rank_layout.Layout(
            hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
        )
        return cls._from_layout(layout, chief_ip)

    @classmethod
    def from_tf_config(cls) -> tuple["DistributedContext", Any]:
        """Read `TF_CONFIG`, and return a context with the TensorFlow strategy that suits it."""
        import tensorflow

        if not os.environ.get("TF_CONFIG"):
            several_gpus = len(tensorflow.config.list_physical_devices("GPU")) > 1
            distribute = tensorflow.distribute
            strategy = distribute.MirroredStrategy() if several_gpus else distribute.get_strategy()
            return cls._from_layout(rank_layout.Layout(), None), strategy
        layout, chief = rank_layout.tensorflow_layout(json.loads(os.environ["TF_CONFIG"]))
        strategy = tensorflow.distribute.MultiWorkerMirroredStrategy()
        return cls._from_layout(layout, os.environ.get("DET_CHIEF_IP") or chief), strategy

    @classmethod
    def _from_layout(cls, layout: rank_layout.Layout, chief_ip: str | None) -> "DistributedContext":
        return cls(**dataclasses.asdict(layout), chief_ip=chief_ip)

    def get_rank(self) -> int:
        """This process's number in the job. The chief's is 0."""
        return self.rank

    def get_local_rank(self) -> int:
        """This process's number on its machine."""
        return self.local_rank

    def get_size(self) -> int:
        """The number of ranks."""
        return self.size

    def get_num_agents(self) -> int:
        """The number of machines."""
        return self.cross_size

    def gather(self, stuff: T) -> list[T] | None:
        """Every rank's `stuff` in rank order on the chief, and None elsewhere."""
        return self._groups.world.gather("gather()", stuff)

    def gather_local(self, stuff: T) -> list[T] | None:
        """`gather` among the ranks of this machine, to local rank 0."""
        return self._groups.local.gather("gather_local()", stuff)

    def allgather(self, stuff: T) -> list[T]:
        """Every rank's `stuff` in rank order, on every rank."""
        return self._groups.world.allgather("allgather()", stuff)

    def allgather_local(self, stuff: T) -> list[T]:
        """`allgather` among the ranks of this machine."""
        return self._groups.local.allgather("allgather_local()", stuff)

    def broadcast(self, stuff: Any) -> Any:
        """The chief's `stuff`, on every rank."""
        return self._groups.world.broadcast("broadcast()", stuff)

    def broadcast_local(self, stuff: Any = None) -> Any:
        """Local rank 0's `stuff`, on every rank of this machine."""
        return self._groups.local.broadcast("broadcast_local()", stuff)

    def close(self) -> None:
        """Leave the job. `core.init()`'s context does this on exit; a second call does nothing."""
        self._groups.close()


class DummyDistributedContext(DistributedContext):
    """Determined's name for the context of one rank."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1, local_rank=0, local_size=1, cross_rank=0, cross_size=1)


def detect() -> DistributedContext:
    """The context that torchrun's variables describe, else srun's, else that of one rank."""
    return DistributedContext._from_layout(rank_layout.detect_layout(os.environ), None)
