"""The description of a trial that older Determined code passes around as `env`."""

import dataclasses
from typing import Any


class ExperimentConfig(dict[str, Any]):
    """An experiment config, with Determined's defaults for what it leaves out."""

    def scheduling_unit(self) -> int:
        """The number of batches between two reports."""
        return int(self.get("scheduling_unit", self.get("batches_per_step", 100)))

    def batches_per_step(self) -> int:
        """The older name of `scheduling_unit`."""
        return int(self.get("batches_per_step", self.scheduling_unit()))

    def slots_per_trial(self) -> int:
        return int(self._section("resources").get("slots_per_trial", 1))

    def native_parallel_enabled(self) -> bool:
        return bool(self._section("resources").get("native_parallel", False))

    def experiment_seed(self) -> int:
        return int(self._section("reproducibility").get("experiment_seed", 0))

    def debug_enabled(self) -> bool:
        return bool(self.get("debug", False))

    def get_checkpoint_storage(self) -> dict[str, Any]:
        return self._section("checkpoint_storage")

    def _section(self, name: str) -> dict[str, Any]:
        return self.get(name) or {}


@dataclasses.dataclass(kw_only=True, repr=False)  # No repr: the config can hold storage keys.
class EnvContext:
    """A trial's ids and settings, as older scripts pass them to `tensorboard.build()`.

    Each argument is also an attribute, with Determined's meaning. `experiment_config` may be a plain dict.
    """

    det_cluster_id: str
    det_experiment_id: str
    det_trial_id: str
    det_agent_id: str = ""
    allocation_id: str = ""
    trial_run_id: int = 0
    trial_seed: int = 0
    experiment_config: ExperimentConfig = dataclasses.field(default_factory=ExperimentConfig)
    hparams: dict[str, Any] = dataclasses.field(default_factory=dict)
    latest_checkpoint: str | None = None
    steps_completed: int = 0
    master_url: str = ""
    master_cert_file: str | None = None
    master_cert_name: str | None = None
    use_gpu: bool = False
    container_gpus: list[str] = dataclasses.field(default_factory=list)
    slot_ids: list[int] = dataclasses.field(default_factory=list)
    debug: bool = False
    managed_training: bool = False
    test_mode: bool = False
    on_cluster: bool = False

    def __post_init__(self) -> None:
        self.experiment_config = ExperimentConfig(self.experiment_config)
