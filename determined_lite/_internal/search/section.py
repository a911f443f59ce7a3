"""What all sections of an experiment file share: the kinds of value, and the treatment of unknown keys."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import pydantic
from pydantic import BeforeValidator, Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from determined_lite._internal.search.errors import suggestion


def problem(message: str, *path: str | int) -> PydanticCustomError:
    """An error about what lies at `path` within the value being checked."""
    return PydanticCustomError("explained", "{message}", {"message": message, "path": path})


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise problem(f"should be a number, not {str(value).lower()}.")
    return value


NUMERIC = BeforeValidator(_not_boolean)
Whole = Annotated[int, Field(ge=-(2**53), le=2**53), NUMERIC]
Count = Annotated[int, Field(ge=0, le=2**53), NUMERIC]
Positive = Annotated[int, Field(ge=1, le=2**53), NUMERIC]
Real = Annotated[float, Field(allow_inf_nan=False), NUMERIC]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)

    # Determined's keys that mean something only on a cluster, and how the list of those names them.
    ignored: ClassVar[tuple[str, ...]] = ()
    dotted: ClassVar[str] = ""

    @classmethod
    def unused(cls, given: Mapping[str, Any]) -> tuple[str, ...]:
        return cls.ignored

    @model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        unused, kept = cls.unused(given), {}
        for key, value in given.items():
            if key in unused:
                if value is not None and info.context is not None:
                    info.context.append(cls.dotted + key)
            elif key not in cls.model_fields:
                near = suggestion(key, [*cls.model_fields, *cls.ignored])
                advice = near if near.endswith("?") else suggestion(key, cls.model_fields)
                raise problem(f"is not a known key. {advice}", key)
            elif value is not None or key == "val":  # For other keys, null means the default.
                kept[key] = value
        return kept
