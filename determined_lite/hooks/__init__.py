"""Hooks are told how a run goes: `core.init(hooks=[hooks.Slack(), hooks.WandB(project="lm")])`."""

from determined_lite._internal.hooks.base import (
    Alert as Alert,
    Checkpoint as Checkpoint,
    End as End,
    Hook as Hook,
    Metrics as Metrics,
    Position as Position,
    Start as Start,
)
from determined_lite._internal.hooks.beaker import Beaker as Beaker
from determined_lite._internal.hooks.run import HookedRun as HookedRun, Link as Link
from determined_lite._internal.hooks.slack import Slack as Slack
from determined_lite._internal.hooks.trackers.comet import Comet as Comet
from determined_lite._internal.hooks.trackers.wandb import WandB as WandB
