"""What programs can rely on, a line each. To record additions: python -m tests.release.surface"""

import importlib
import inspect
import json
import pathlib
import re

from docs import build_api

PROJECT = pathlib.Path(__file__).parents[2]
SNAPSHOT = pathlib.Path(__file__).with_name("surface.txt")
SCHEMA = PROJECT / "determined_lite/_internal/search/experiment.schema.json"


def callable_lines(name, function):
    yield name
    for position, parameter in enumerate(build_api.parameters(function) or []):
        by_position = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        text = build_api.plain(str(parameter))
        yield f"{name}({position}: {text})" if by_position else f"{name}({text})"


def python_lines():
    for module_name in build_api.MODULES:
        module = importlib.import_module(module_name)
        for name, value in build_api.public_values(module):
            path = f"{module_name}.{name}"
            yield path
            if inspect.isfunction(value):
                yield from callable_lines(path, value)
            elif inspect.isclass(value) and build_api.is_ours(value):
                if build_api.is_made_by_users(value):
                    yield from callable_lines(path, value)
                yield from (f"{path}.{field}" for field in build_api.fields(value))
                for member, item in build_api.members(value).items():
                    yield from callable_lines(f"{path}.{member}", item)


def path_lines():
    """Every other module that users can import or run, such as Determined's paths to our classes."""
    for file in PROJECT.glob("determined_lite/**/*.py"):
        name = ".".join(file.relative_to(PROJECT).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in name and name not in build_api.MODULES:
            yield from (f"{name}.{item}" for item in build_api.public_names(importlib.import_module(name)))


def experiment_file_lines():
    def keys(schema):
        for name, child in schema.get("properties", {}).items():
            yield name
            yield from (f"{name}.{key}" for key in keys(child))
        for child in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            yield from keys(child)
        if "$ref" in schema and (target := schema["$ref"].rpartition("/")[2]) not in open_references:
            open_references.append(target)
            yield from keys(whole["$defs"][target])
            open_references.pop()

    whole, open_references = json.loads(SCHEMA.read_text()), []
    return {f"experiment file: {key}" for key in keys(whole)}


def command_lines():
    import typer.main

    from determined_lite import cli
    from determined_lite.cli import _app
    from determined_lite.exec import _gc_arguments

    def walk(name, command):
        yield name
        for parameter in command.params:
            yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
        for child_name, child in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {child_name}", child)

    yield from walk("det-lite", typer.main.get_command(_app._build(cli.COMMANDS, cli.GROUPS, [])))
    for action in _gc_arguments.make_parser()._actions:
        yield from (f"gc_checkpoints {flag}" for flag in action.option_strings)


def variable_lines():
    """The variables that the manual offers, as long as the source still knows them."""
    pattern = re.compile(r"DET_LITE_[A-Z_]+[A-Z]\b")

    def named_in(paths):
        return {name for path in paths for name in pattern.findall(path.read_text())}

    return named_in(PROJECT.glob("docs/*.md")) & named_in(PROJECT.glob("determined_lite/**/*.py"))


def current():
    return {*python_lines(), *path_lines(), *experiment_file_lines(), *command_lines(), *variable_lines()}


def recorded():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(current() | recorded())))
