"""The `hyperparameters` of an experiment file. The descriptions end up in the JSON Schema."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator
from typing_extensions import Self, TypeAliasType

from determined_lite._internal.search.errors import suggestion
from determined_lite._internal.search.section import Positive, Real, Section, Whole, problem

_HPARAM_TYPES = ("const", "int", "double", "log", "categorical")


class Const(Section):
    """One value for every trial."""

    type: Literal["const"]
    val: Any


class _Range(Section):
    minval: Real
    maxval: Real
    count: Positive | None = None
    """How many evenly spaced values a grid search tries."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.minval >= self.maxval:
            raise problem(f"must be below maxval ({self.maxval:g}). For one value, use type const.", "minval")
        return self


class Int(_Range):
    """Whole numbers, both ends included."""

    type: Literal["int"]
    minval: Whole
    maxval: Whole


class Double(_Range):
    """Real numbers."""

    type: Literal["double"]


class Log(_Range):
    """`base` to the power of a number from `minval` to `maxval`."""

    type: Literal["log"]
    base: Annotated[Real, Field(gt=0)]

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        for key in ("minval", "maxval"):
            if abs(getattr(self, key) * math.log10(self.base)) > 300:
                raise problem("is an exponent, and too large. For 0.001 in base 10, write -3.", key)
        return self


class Categorical(Section):
    """One of the values listed."""

    type: Literal["categorical"]
    vals: Annotated[list[Any], Field(min_length=1)]


def _spell_out(value: Any) -> Any:
    if not isinstance(value, dict):
        return {"type": "const", "val": value}
    as_const = "To pass this mapping on as it is, write {type: const, val: ...} around it."
    if "type" in value and value["type"] not in _HPARAM_TYPES:
        advice = suggestion(str(value["type"]).replace("float", "double"), _HPARAM_TYPES)
        raise problem(f"is not a type of hyperparameter. {advice} {as_const}", "type")
    if "type" not in value and ("vals" in value or {"minval", "maxval"} <= value.keys()):
        raise problem(f"looks like a range, but has no key 'type'. {as_const}")
    return value


def _hparam_tag(value: Any) -> str:
    kind = value.get("type", "nested") if isinstance(value, dict) else value.type
    return f"<{kind}>"


Hyperparameter = TypeAliasType(  # type: ignore[misc]
    "Hyperparameter",
    Annotated[
        Annotated[Const, Tag("<const>")]
        | Annotated[Int, Tag("<int>")]
        | Annotated[Double, Tag("<double>")]
        | Annotated[Log, Tag("<log>")]
        | Annotated[Categorical, Tag("<categorical>")]
        | Annotated[dict[str, "Hyperparameter"], Tag("<nested>")],  # type: ignore[misc]
        Discriminator(_hparam_tag),
        BeforeValidator(_spell_out),
    ],
)
