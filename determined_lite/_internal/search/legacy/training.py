"""The keys that drive a Trial class. Their descriptions end up in the JSON Schema."""

from typing import Any, Literal

from pydantic import Field, model_serializer, model_validator
from typing_extensions import Self

from determined_lite._internal.search.section import Count, Positive, Section, problem


class Period(Section):
    """A period in exactly one unit. 0 means only at the end."""

    batches: Count | None = None
    epochs: Count | None = None
    records: Count | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise problem("needs exactly one of batches, epochs and records.")
        return self

    @model_serializer
    def _only_its_unit(self) -> dict[str, Any]:
        return {unit: number for unit, number in self if number is not None}


class Optimizations(Section):
    ignored = (
        *("auto_tune_tensor_fusion", "average_training_metrics", "grad_updates_size_file"),
        *("gradient_compression", "tensor_fusion_cycle_time", "tensor_fusion_threshold"),
    )
    dotted = "optimizations."

    aggregation_frequency: Positive = 1
    """How many batches' gradients each optimizer step takes."""
    average_aggregated_gradients: bool = True
    """Whether those gradients are averaged, or else summed."""
    mixed_precision: str = "O0"
    """Only O0. For mixed precision, call context.experimental.use_amp()."""

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.mixed_precision != "O0":
            advice = "Remove it, and call context.experimental.use_amp() in the Trial's __init__."
            raise problem(f"is no longer supported, as in Determined. {advice}", "mixed_precision")
        return self


class Profiling(Section):
    ignored = ("begin_on_batch", "end_after_batch", "sync_timings")
    dotted = "profiling."

    enabled: bool = False
    """Whether a Trial class records the machine's metrics."""


class TrialKeys(Section):
    """The top-level keys. A script can read them too, in `info.trial._config`."""

    min_validation_period: Period = Field(default_factory=lambda: Period(batches=0))
    """How often a Trial class validates."""
    min_checkpoint_period: Period = Field(default_factory=lambda: Period(batches=0))
    """How often a Trial class saves."""
    scheduling_unit: Positive = 100
    """After how many batches a Trial class reports its training metrics."""
    checkpoint_policy: Literal["best", "all", "none"] = "best"
    """After which validations a Trial class saves."""
    perform_initial_validation: bool = False
    """Whether a Trial class validates before its first batch."""
    records_per_epoch: Count = 0
    """For the Trial's own code. An epoch is always one pass over the training data."""
    optimizations: Optimizations = Field(default_factory=Optimizations)
    profiling: Profiling = Field(default_factory=Profiling)
