"""The JSON Schema of experiment files."""

from typing import Any

from determined_lite._internal.search.config import ExperimentConfig
from determined_lite._internal.search.legacy import spellings
from determined_lite._internal.search.section import Section


def json_schema() -> dict[str, Any]:
    schema = ExperimentConfig.model_json_schema()
    definitions = schema["$defs"]
    sections: list[type[Section]] = [ExperimentConfig, *Section.__subclasses__()]
    ignored = {section.__name__: section.ignored for section in sections}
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
    _add_older_spellings(schema)
    schema["patternProperties"] = {"^x-": {"description": "A place for anchors."}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "Experiment"}


def _add_older_spellings(schema: dict[str, Any]) -> None:
    top, searcher = schema["properties"], schema["$defs"]["Searcher"]["properties"]
    steps = {"type": "integer", "minimum": 1, "deprecated": True}
    top["batches_per_step"] = {**steps, "description": "An older name for scheduling_unit."}
    for key in spellings.PERIODS:
        top[key]["anyOf"].append({**steps, "minimum": 0})
    for old, new in spellings.LENGTHS_IN_STEPS.items():
        searcher[old] = {**steps, "description": f"{new}, in steps of batches_per_step."}
    about = "The total length of all trials. Give max_trials instead."
    searcher["budget"] = {"$ref": "#/$defs/Length", "deprecated": True, "description": about}
    _allow(searcher["name"], {"enum": list(spellings.SUCCESSORS), "deprecated": True})


def _allow(field: dict[str, Any], alternative: dict[str, Any]) -> None:
    rules = {key: field.pop(key) for key in list(field) if key not in ("description", "default")}
    field["anyOf"] = [rules, alternative]
