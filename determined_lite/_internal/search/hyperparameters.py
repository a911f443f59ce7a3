"""The `hyperparameters` of an experiment file. The descriptions end up in the JSON Schema."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator
from typing_extensions import Self, TypeAliasType

from determined_lite._internal.search.errors import suggestion
from determined_lite._internal.search.section import Positive, Real, Section, Whole, problem

_HPARAM_TYPES = ("const", "int", "double", "log", "categorical")
_MOST_DECADES = 12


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
        if self.base == 1:
            raise problem("is 1, so every trial would get the value 1.", "base")
        if self._looks_like_values():
            low, high = (math.log(value, self.base) for value in (self.minval, self.maxval))
            raise problem(
                f"and maxval are exponents, so this would search from {self.base**self.minval:.6g} to "
                f"{self.base**self.maxval:.6g}. To search from {self.minval:g} to {self.maxval:g}, write "
                f"minval: {min(low, high):.4g} and maxval: {max(low, high):.4g}.",
                "minval",
            )
        return self

    def _looks_like_values(self) -> bool:
        """Whether the bounds are implausible as exponents: small fractions, or whole numbers far apart."""
        decades = (self.maxval - self.minval) * abs(math.log10(self.base))
        return self.minval > 0 and (self.minval <= 0.1 or self.maxval < 1 or decades > _MOST_DECADES)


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
    if value.keys() in ({"values"}, {"distribution", "min", "max"}):
        advice = "Write {type: categorical, vals: [...]}, or a range with type, minval and maxval."
        raise problem(f"looks like a range in another tool's format. {advice} {as_const}")
    return value


def check_indentation(hyperparameters: Any) -> Any:
    """Refuse a range whose keys stand beside its name, where each would be a constant."""
    if not isinstance(hyperparameters, dict) or hyperparameters.get("type") not in _HPARAM_TYPES:
        return hyperparameters
    if hyperparameters.keys() & {"val", "vals", "minval"}:
        raise problem("belongs to a hyperparameter. Indent it and its other keys below that name.", "type")
    return hyperparameters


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
