"""Hooks are told how a run goes: `core.init(hooks=[hooks.Slack(), hooks.WandB(project="lm")])`."""

from typing import TYPE_CHECKING

from determined_lite import _lazy

if TYPE_CHECKING:
    from determined_lite.hooks._beaker import Beaker
    from determined_lite.hooks._comet import Comet
    from determined_lite.hooks._hook import Alert, Checkpoint, End, Hook, Metrics, Position, Start
    from determined_lite.hooks._run import HookedRun, Link
    from determined_lite.hooks._slack import Slack
    from determined_lite.hooks._wandb import WandB
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            "._hook": ["Alert", "Checkpoint", "End", "Hook", "Metrics", "Position", "Start"],
            "._run": ["HookedRun", "Link"],
            "._beaker": ["Beaker"],
            "._comet": ["Comet"],
            "._slack": ["Slack"],
            "._wandb": ["WandB"],
        },
    )

__all__ = [
    "Alert",
    "Beaker",
    "Checkpoint",
    "Comet",
    "End",
    "Hook",
    "HookedRun",
    "Link",
    "Metrics",
    "Position",
    "Slack",
    "Start",
    "WandB",
]
