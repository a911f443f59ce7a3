"""The JSON Schema of experiment files."""

from typing import Any

from determined_lite._internal.search.config import ExperimentConfig
from determined_lite._internal.search.section import Section


def json_schema() -> dict[str, Any]:
    schema = ExperimentConfig.model_json_schema()
    definitions = schema["$defs"]
    ignored = {section.__name__: section.ignored for section in Section.__subclasses__()}
    for name, section in [("ExperimentConfig", schema), *definitions.items()]:
        if "properties" not in section:
            continue
        for key, field in section["properties"].items():
            field.pop("title", None)
            if key not in section.get("required", ()) and field.get("default", ...) is not None:
                _allow(field, {"type": "null"})
        for key in ignored.get(name, ()):
            section["properties"][key] = {"description": "Ignored: it has a meaning only on a cluster."}

    # Our validators accept these forms too, which pydantic cannot see.
    kinds = definitions["Hyperparameter"].pop("oneOf")
    kinds[-1]["not"] = {"required": ["type"]}
    definitions["Hyperparameter"]["anyOf"] = [*kinds, {"not": {"type": "object"}}]
    schema["properties"]["checkpoint_storage"]["anyOf"].append({"type": "string"})
    schema["patternProperties"] = {"^x-": {"description": "A place for anchors."}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "Experiment"}


def _allow(field: dict[str, Any], alternative: dict[str, Any]) -> None:
    rules = {key: field.pop(key) for key in list(field) if key not in ("description", "default")}
    field["anyOf"] = [rules, alternative]
