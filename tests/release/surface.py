"""What programs can rely on, a line each: all that the manual's reference shows, and nothing else.

The pages declare the names, and the code supplies their signatures. A name that the pages show and the
code lacks is an error. To record additions: python -m tests.release.surface
"""

import dataclasses
import enum
import functools
import inspect
import json
import pathlib
import pkgutil
import re
import subprocess

from ruamel.yaml import YAML

PROJECT = pathlib.Path(__file__).parents[2]
REFERENCE = PROJECT / "docs/reference"
SNAPSHOT = pathlib.Path(__file__).with_name("surface.txt")
SCHEMA = PROJECT / "determined_lite/_internal/search/experiment.schema.json"
HEADER = "# What the manual shows. A line may leave only with an upgrade step in CHANGELOG.md."


def directives():
    """The name, object and mkdocstrings options of each `:::` line in the API reference."""
    for page in sorted(REFERENCE.glob("api/*.md")):
        for path, options in re.findall(r"^::: (\S+)(?:\n    options: (.*))?", page.read_text(), re.M):
            options = YAML(typ="safe").load(options) or {}
            name = f"determined_lite.{options['heading']}" if "heading" in options else path
            yield name, pkgutil.resolve_name(path), options


def callable_lines(name, function):
    yield name
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A property, or an exception with Python's own constructor.
        return
    public = (p for p in listed if p.name != "self" and not p.name.startswith("_"))
    for position, parameter in enumerate(public):
        text = str(parameter.replace(annotation=parameter.empty))
        text = re.sub(r"<(\w+\.\w+): [^>]*>", r"\1", text)  # enum members
        text = re.sub(r"<(factory|function [^>]*>?[^>]*|[^<>]* at 0x\w+)>", "...", text)
        by_position = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        yield f"{name}({position}: {text})" if by_position else f"{name}({text})"


def attributes(cls):
    """Those that its docstring lists."""
    section = re.search(r"^Attributes:\n((?:    .*\n?)+)", inspect.cleandoc(cls.__doc__), re.M)
    names = re.findall(r"^    (\w+): ", section[1], re.M) if section else []
    source = "".join(inspect.getsource(c) for c in cls.__mro__ if c.__module__.startswith("determined_lite"))
    for name in names:
        exists = hasattr(cls, name) or re.search(rf"self\.{name}\b[^=\n]* = |^    {name}: ", source, re.M)
        assert exists, f"the docstring of {cls.__name__} lists {name}, which it does not have"
    return names


def class_lines(name, cls, options):
    is_made_by_users = options.get("merge_init_into_class", True) and not issubclass(cls, enum.Enum)
    yield from callable_lines(name, cls) if is_made_by_users else [name]
    fields = dataclasses.fields(cls) if is_made_by_users and dataclasses.is_dataclass(cls) else ()
    shown = [*attributes(cls), *(field.name for field in fields if not field.name.startswith("_"))]
    yield from (f"{name}.{attribute}" for attribute in shown)
    kinds = (property, functools.cached_property, classmethod, staticmethod)
    for owner in cls.__mro__ if options.get("inherited_members") else [cls]:
        for member, value in vars(owner).items():
            is_public = not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, kinds))
            if is_public and value.__doc__:
                yield from callable_lines(f"{name}.{member}", getattr(cls, member))


def python_lines():
    for name, value, options in directives():
        if inspect.isclass(value):
            yield from class_lines(name, value, options)
        elif inspect.isfunction(value) and ".pytest_plugin." not in name:
            yield from callable_lines(name, value)
        else:
            yield name


def other_path_lines():
    table = (REFERENCE / "api/index.md").read_text().partition("## Other import paths")[2]
    for module, names in re.findall(r"^\| `(\S+)` \| (.*) \|", table, re.M):
        for name in re.findall(r"`(\w+)`", names):
            pkgutil.resolve_name(f"{module}:{name}")
            yield f"{module}.{name}"


@functools.cache
def options_by_command():
    """What the code accepts."""
    import typer.main

    from determined_lite import cli
    from determined_lite.cli import _app
    from determined_lite.exec import _gc_arguments

    def walk(name, command):
        flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        yield name, {flag for flag in flags if flag.startswith("-")}
        for child_name, child in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {child_name}", child)

    found = dict(walk("det-lite", typer.main.get_command(_app._build(cli.COMMANDS, cli.GROUPS, []))))
    actions = _gc_arguments.make_parser()._actions
    return found | {"gc_checkpoints": {flag for action in actions for flag in action.option_strings}}


def shown_options():
    """For each command, the options in the first column of its table in the command reference."""
    page = (REFERENCE / "commands.md").read_text()
    shown = {"det-lite": set(re.findall(r"`det-lite (--[\w-]+)`", page))}
    for name, section in re.findall(r"^## `(.*?)`\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        cells = " ".join(re.findall(r"^\| (`-.*?) \|", section, re.M))
        flags = set(re.findall(r"`(--?[\w-]+)", cells))
        flags |= {flag.replace("_", "-") for flag in flags}
        if "`--storage" not in cells and name not in ("check-resume", "experiment-schema", "gc_checkpoints"):
            flags.add("--storage")  # The page says so once, for all commands that use a storage.
        shown[name if name == "gc_checkpoints" else f"det-lite {name}"] = flags
    return shown


def command_lines():
    for command, flags in shown_options().items():
        unknown = flags - options_by_command()[command]
        assert not unknown, f"the manual shows options that {command} lacks: {unknown}"
        yield from (command, *(f"{command} {flag}" for flag in flags))
    page = (REFERENCE / "commands.md").read_text()
    for module in re.findall(r"`python -m (determined_lite[\w.]*)", page):
        pkgutil.resolve_name(module)
        yield f"python -m {module}"


def experiment_file_lines():
    """The schema's keys, since `det-lite experiment-schema` shows them all."""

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


def variable_lines():
    shown = set(re.findall(r"^\| `(DET_LITE_\w+)`", (REFERENCE / "variables.md").read_text(), re.M))
    source = "".join(path.read_text() for path in PROJECT.glob("determined_lite/**/*.py"))
    unknown = shown - set(re.findall(r"DET_LITE_\w+", source))
    assert not unknown, f"the manual shows variables that the code does not read: {unknown}"
    return shown


@functools.cache
def current():
    kinds = (python_lines, other_path_lines, command_lines, experiment_file_lines, variable_lines)
    return {line for kind in kinds for line in kind()}


def parse(text):
    """The file had no header while it listed private names too."""
    return set(text.splitlines()[1:]) if text.startswith("#") else set()


def recorded():
    return parse(SNAPSHOT.read_text())


def ever_recorded():
    """The lines of every committed version."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=SNAPSHOT.parent, capture_output=True, text=True).stdout

    commits = git("log", "--format=%H", "--", SNAPSHOT.name).split()
    return {line for commit in commits for line in parse(git("show", f"{commit}:./{SNAPSHOT.name}"))}


def without_upgrade_step(lines, changelog):
    """Those lines for which no one step names, in backquotes, both the thing and the argument or option."""
    sections = re.findall(r"^### Upgrade steps\n(.*?)(?=^#|\Z)", changelog, re.M | re.S)
    steps = [step for section in sections for step in section.split("\n- ")]
    quoted = [set(re.findall(r"[\w-]+", " ".join(re.findall(r"`(.*?)`", step, re.S)))) for step in steps]

    def words(line):
        line = re.sub(r"\(\d+: |\[i\]", "(", line.partition("=")[0].removeprefix("experiment file: "))
        return set([w for w in re.findall(r"[\w-]+", line) if w not in ("determined_lite", "det-lite")][-2:])

    return sorted(line for line in lines if not any(words(line) <= step for step in quoted))


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in [HEADER, *sorted(current() | recorded())]))
