"""Hooks are told how a run goes: `core.init(hooks=[hooks.Slack(), hooks.WandB(project="lm")])`."""

import importlib
from typing import TYPE_CHECKING, Any

from determined_lite.hooks._hook import Alert, Checkpoint, End, Hook, Metrics, Position, Start
from determined_lite.hooks._run import HookedRun, Link

if TYPE_CHECKING:
    from determined_lite.hooks._beaker import Beaker
    from determined_lite.hooks._comet import Comet
    from determined_lite.hooks._slack import Slack
    from determined_lite.hooks._wandb import WandB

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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("Beaker", "Comet", "Slack", "WandB"):
            return getattr(importlib.import_module(f"{__name__}._{name.lower()}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
