"""The keys of an experiment file. Their descriptions end up in the JSON Schema."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator
from typing_extensions import Self

from determined_lite._internal.checkpoint.direction import plain_direction
from determined_lite._internal.search.hyperparameters import Hyperparameter, check_indentation
from determined_lite._internal.search.legacy import entrypoints, spellings
from determined_lite._internal.search.legacy.training import TrialKeys
from determined_lite._internal.search.section import NUMERIC, Count, Positive, Real, Section, Text, problem
from determined_lite._internal.storage.locate import check_config, parse_location

_HALVING_KEYS = ("max_concurrent_trials", "max_trials", "sampler", "time_metric", "max_time", "divisor")
# What each searcher takes beyond the keys common to all.
_SEARCHER_KEYS = {
    "single": (),
    "grid": ("max_concurrent_trials",),
    "random": ("max_concurrent_trials", "max_trials", "sampler"),
    "async_halving": (*_HALVING_KEYS, "num_rungs"),
    "adaptive_asha": (*_HALVING_KEYS, "mode", "max_rungs", "bracket_rungs"),
}

Rungs = Annotated[int, Field(ge=1, le=32), NUMERIC]


def _shape(value: Any) -> str:
    if isinstance(value, dict | pydantic.BaseModel):
        return "<mapping>"
    return "<list>" if isinstance(value, list) else "<scalar>"


def _by_shape(expected: str) -> Discriminator:
    return Discriminator(_shape, custom_error_type="shape", custom_error_message=f"should be {expected}")


class Length(Section):
    """A length in exactly one unit."""

    batches: Positive | None = None
    epochs: Positive | None = None
    records: Positive | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise problem("needs exactly one of batches, epochs and records.")
        return self


class Searcher(Section):
    """Which trials run, and for how long."""

    ignored = ("stop_once", "train_stragglers", "unit")
    dotted = "searcher."

    name: Literal["single", "grid", "random", "async_halving", "adaptive_asha"]
    metric: Text
    """The validation metric that ranks trials and checkpoints."""
    smaller_is_better: bool = True
    max_trials: Positive | None = None
    """How many trials to run. It may be raised later."""
    max_concurrent_trials: Count = 16
    """The most trials that run at once, over all workers. With 0, the searcher decides."""
    sampler: Literal["random", "tpe"] = "random"
    """How points are chosen. tpe needs the optuna extra."""
    time_metric: Text | None = None
    """The validation metric that says how far a trial has trained."""
    max_time: Positive | None = None
    """The value of time_metric at which a trial is fully trained."""
    max_length: (
        Annotated[
            Annotated[Positive, Tag("<scalar>")] | Annotated[Length, Tag("<mapping>")],
            _by_shape("a number, or a mapping such as {batches: 1000}"),
        ]
        | None
    ) = None
    """The full length, for Trial classes and for scripts that loop over searcher.operations()."""
    divisor: Annotated[Real, Field(gt=1, le=1e6)] = 4.0
    """One trial in this many goes on from each rung."""
    num_rungs: Rungs | None = None
    mode: Literal["aggressive", "standard", "conservative"] = "standard"
    """How eagerly adaptive_asha stops trials."""
    max_rungs: Rungs = 5
    bracket_rungs: list[Rungs] = Field([])
    """The number of rungs in each bracket, instead of what mode gives."""
    source_checkpoint_uuid: Text | None = None
    """A checkpoint from which every trial starts."""
    source_trial_id: Count | None = None
    """Only a cluster knows trials by id. Use source_checkpoint_uuid."""

    @classmethod
    def unused(cls, given: Mapping[str, Any]) -> tuple[str, ...]:
        """Ignore other searchers' keys too, so that `--config searcher.name=random` works on any file."""
        own = _SEARCHER_KEYS.get(str(given.get("name")), _HALVING_KEYS)
        return (*cls.ignored, *(key for keys in _SEARCHER_KEYS.values() for key in keys if key not in own))

    @property
    def halves(self) -> bool:
        return self.name in ("async_halving", "adaptive_asha")

    @property
    def length(self) -> tuple[str | None, int] | None:
        """The unit and number of `max_length`."""
        if isinstance(self.max_length, Length):
            return next(iter(self.max_length.model_dump(exclude_none=True).items()))
        return None if self.max_length is None else (None, self.max_length)

    @model_validator(mode="after")
    def _check_needs(self) -> Self:
        needed: list[str] = [key for key in ("max_trials", "num_rungs") if key in _SEARCHER_KEYS[self.name]]
        if self.halves and (self.max_length is None or self.max_time):
            needed += ["time_metric", "max_time"]
        for key in needed:
            if getattr(self, key) is None:
                raise problem(f"is missing, and {self.name} needs it.", key)
        if "smaller_is_better" not in self.model_fields_set and plain_direction(self.metric) is False:
            raise problem(
                "looks like a score, but by default the smallest value wins and the other checkpoints are "
                "deleted. Add `smaller_is_better: false`, or `true` if smaller really is better.",
                "metric",
            )
        if self.source_trial_id is not None:
            advice = "Give that trial's checkpoint as source_checkpoint_uuid."
            raise problem(f"names a trial on a cluster. {advice}", "source_trial_id")
        return self


class CheckpointStorage(Section):
    """Where checkpoints and the record go, and which checkpoints outlast the experiment."""

    ignored = ("propagation",)
    dotted = "checkpoint_storage."

    type: Literal["shared_fs", "directory", "s3", "gcs", "azure"] | None = None
    host_path: str | None = None
    storage_path: str | None = None
    container_path: str | None = None
    checkpoint_path: str | None = None
    tensorboard_path: str | None = None
    bucket: str | None = None
    prefix: str | None = None
    endpoint_url: str | None = None
    access_key: str | None = Field(None, repr=False)
    secret_key: str | None = Field(None, repr=False)
    container: str | None = None
    account_url: str | None = Field(None, repr=False)
    connection_string: str | None = Field(None, repr=False)
    credential: str | None = Field(None, repr=False)
    temp_dir: str | None = None
    save_experiment_best: Count = 0
    """Keep this many of the whole experiment's best checkpoints."""
    save_trial_best: Count = 1
    """Keep this many of each trial's best checkpoints."""
    save_trial_latest: Count = 1
    """Keep this many of each trial's newest checkpoints."""

    @property
    def location(self) -> dict[str, str]:
        return {key: value for key, value in self if isinstance(value, str)}

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        try:
            if self.location:
                check_config(self.location)
        except ValueError as error:
            raise problem(f"is not a storage location: {error}") from None
        return self


class Resources(Section):
    ignored = (
        *("agent_label", "devices", "distributed", "is_single_node", "max_slots", "native_parallel"),
        *("optimized_parallel", "priority", "resource_pool", "shm_size", "slots", "weight"),
    )
    dotted = "resources."

    slots_per_trial: Annotated[int, Field(ge=0, le=4096), NUMERIC] = 1
    """How many GPUs each trial sees, and how many ranks a Trial class or a launcher gets."""


def _assignment(text: Any) -> Any:
    if not isinstance(text, str) or not re.fullmatch(r"[^=\s\0]+=[^\0]*", text):
        raise problem("should have the form NAME=value.")
    return text


Variables = list[Annotated[str, BeforeValidator(_assignment)]]


class VariablesByDevice(Section):
    """The list that applies depends on the trial's devices."""

    cpu: Variables = Field([])
    cuda: Variables = Field([])
    rocm: Variables = Field([])
    gpu: Variables = Field([])
    """An older name for cuda."""


class Environment(Section):
    ignored = (
        *("add_capabilities", "drop_capabilities", "force_pull_image", "image", "pod_spec", "ports"),
        *("pbs", "proxy_ports", "registry_auth", "slurm"),
    )
    dotted = "environment."

    environment_variables: Annotated[
        Annotated[Variables, Tag("<list>")] | Annotated[VariablesByDevice, Tag("<mapping>")],
        _by_shape("a list of NAME=value"),
    ] = Field([], repr=False)
    """NAME=value, in which $OTHER stands for another variable."""

    def variables(self, device: str) -> list[tuple[str, str]]:
        given = self.environment_variables
        if isinstance(given, VariablesByDevice):
            given = getattr(given, device) or (given.gpu if device == "cuda" else [])
        return [(name, value) for name, _, value in (text.partition("=") for text in given)]


class Reproducibility(Section):
    experiment_seed: Count | None = None
    """Decides the points and each trial's seed. By default one is drawn when the experiment begins."""


def _storage_shortcut(value: Any) -> Any:
    try:
        return parse_location(value) if isinstance(value, str) else value
    except ValueError as error:
        raise problem(f"is not a storage location: {error}") from None


class ExperimentConfig(TrialKeys):
    """An experiment for `det-lite run`, in Determined's format."""

    ignored = (
        *("bind_mounts", "data_layer", "debug", "description", "integrations", "internal", "labels"),
        *("log_policies", "pbs", "preemption_timeout", "project", "retention_policy", "security", "slurm"),
        *("tensorboard_storage", "workspace"),
    )

    name: Text | None = None
    """The same name in the same storage is the same experiment. The default is the folder's and file's."""
    entrypoint: Annotated[
        Annotated[Text, Tag("<scalar>")] | Annotated[list[Text], Field(min_length=1), Tag("<list>")],
        _by_shape("a command, as text or as a list"),
    ]
    """What a trial runs, in the file's folder: text for `sh -c`, a list of arguments, or `module:Class`."""
    searcher: Searcher
    hyperparameters: Annotated[dict[str, Hyperparameter], BeforeValidator(check_indentation)] = Field({})
    checkpoint_storage: Annotated[CheckpointStorage, BeforeValidator(_storage_shortcut)] = Field(
        default_factory=lambda: CheckpointStorage.model_validate({})
    )
    resources: Resources = Field(default_factory=Resources)
    environment: Environment = Field(default_factory=lambda: Environment.model_validate({}))
    reproducibility: Reproducibility = Field(default_factory=Reproducibility)
    max_restarts: Count = 5
    """How often a failing trial is started again."""
    data: dict[str, Any] = Field({}, repr=False)
    """Anything. Trials find it in `info.user_data`."""
    hooks: dict[str, dict[str, Any] | None] = Field({}, repr=False)
    """Built-in hooks to attach to every trial, each with its settings."""

    @model_validator(mode="before")
    @classmethod
    def _modernize(cls, given: Any) -> Any:
        return spellings.modernized(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _settle_length_of_class(self) -> Self:
        """A Trial class has no loop of its own, so it needs a length with a unit."""
        searcher = self.searcher
        if not entrypoints.trial_class(self.entrypoint):
            return self
        if isinstance(searcher.max_length, int):
            searcher.max_length = Length(batches=searcher.max_length)
        unit = searcher.length[0] if searcher.length else None
        if unit is None and searcher.time_metric not in ("batches", "epochs"):
            advice = "Write, for example, `max_length: {batches: 1000}`."
            raise problem(f"is missing, and a Trial class needs it. {advice}", "searcher", "max_length")
        counts_records = self.min_validation_period.records or self.min_checkpoint_period.records
        if (unit == "records" or counts_records) and "global_batch_size" not in self.hyperparameters:
            raise problem(
                "is missing, and lengths in records need it.", "hyperparameters", "global_batch_size"
            )
        return self

    @model_validator(mode="after")
    def _check_entrypoint(self) -> Self:
        if isinstance(self.entrypoint, str) and "\xa0" in self.entrypoint:
            raise problem("has a no-break space, at which no shell splits. Type a plain one.", "entrypoint")
        return self
