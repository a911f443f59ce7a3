"""Checking that the ranks' loaders and streams divide the same samples in the same order."""

from collections.abc import Mapping
from typing import Any

from determined_lite._internal.ranks.group import Group
from determined_lite._internal.state import tree


def check(world: Group, call: str, targets: Mapping[str, Any]) -> None:
    """With a seed for each rank, for example, an epoch would repeat some samples and miss others."""
    if world.size == 1:
        return
    own = {
        name: each._division_among_ranks()
        for name, each in targets.items()
        if hasattr(type(each), "_division_among_ranks")
    }
    gathered = world.allgather(call, own)
    for name in own:
        of_ranks = [each.get(name, {}) for each in gathered]
        # Under model parallelism fewer ranks divide the data, and it is not known here which do.
        if not all(each.get("world_size") == world.size for each in of_ranks):
            continue
        for rank, each in enumerate(of_ranks):
            if differing := [key for key, value in of_ranks[0].items() if each.get(key) != value]:
                raise ValueError(
                    f"{tree.show((name,))} has another {differing[0]} on rank {rank} than on rank 0, so the "
                    "ranks would repeat some samples and miss others. Build it alike on every rank: it "
                    "divides the samples itself. If each rank has its own data, pass rank=0, world_size=1."
                )
