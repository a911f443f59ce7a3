"""The text of a batch script, and the checks on what goes into it."""

import dataclasses
import re
import shlex
from collections.abc import Mapping, Sequence


def variable(name: str) -> str:
    """A placeholder for a variable in a command. It uses NUL, which no real argument can contain."""
    return f"\0{name}\0"


ARRAY_TASK = variable("SLURM_ARRAY_TASK_ID")

_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}")
_ARRAY = re.compile(r"\d+(-\d+(:\d+)?)?(,\d+(-\d+(:\d+)?)?)*(%\d+)?")
_LONGEST_WARNING = 65535
_VARIABLE_SPELLINGS = {
    "array": "array_inx",
    "mem": "mem_per_node",
    "requeue": "no_requeue",
    "time": "timelimit",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resources:
    """What to ask Slurm for. Slurm's own defaults apply to whatever is left out.

    Attributes:
        gpus, cpus, memory: For each node. `memory` is like "64G".
        time: The limit, in minutes or as "[days-]hours:minutes:seconds".
        array: Task numbers, like "0-9%2".
        setup: Shell lines that run before the command, such as "module load cuda".
        sbatch: Any other sbatch options, like "--qos=long". They override ours.
        log_dir: Each job gets a folder in it, and `latest-run` there links to the newest.
    """

    partition: str | None = None
    account: str | None = None
    nodes: int = 1
    gpus: int | str | None = None
    cpus: int | None = None
    memory: str | None = None
    time: int | str | None = None
    array: str | None = None
    job_name: str | None = None
    setup: Sequence[str] = ()
    sbatch: Sequence[str] = ()
    log_dir: str = "slurm-logs"

    def __post_init__(self) -> None:
        if self.nodes < 1 or (self.cpus is not None and self.cpus < 1):
            raise ValueError("--nodes and --cpus must be 1 or more.")
        if self.gpus is not None and not re.fullmatch(r"([\w.-]+:)?\d+", str(self.gpus)):
            raise ValueError(f"--gpus must be a number for each node, like 8 or h100:8, not {self.gpus!r}.")
        if self.time is not None and not _TIME.fullmatch(str(self.time)):
            raise ValueError(f"--time must be minutes, or like 12:00:00 or 2-00:00:00, not {self.time!r}.")
        if self.array is not None and not _ARRAY.fullmatch(str(self.array)):
            raise ValueError(f"--array must be like 0-9, 1,3,5 or 0-99%4, not {self.array!r}.")
        if isinstance(self.setup, str) or isinstance(self.sbatch, str):
            raise TypeError("setup and sbatch take a list of strings, not one string.")
        for option in self.sbatch:
            if not option.startswith("-"):
                raise ValueError(
                    f"--sbatch takes an option with its dashes, like --qos=long, not {option!r}."
                )
            if owned := re.match(r"--(array|nodes|output|time|wrap|wait)(?![\w-])|-[aNotW]", option):
                advice = "Use --array, --nodes, --time, --log-dir or --follow."
                raise ValueError(f"{owned[0]} cannot be passed on to sbatch. {advice}")

    @property
    def gpu_count(self) -> int:
        return int(str(self.gpus or 0).rpartition(":")[2])


def limit_seconds(time: int | str) -> int:
    days, dash, rest = str(time).rpartition("-")
    parts = [int(part) for part in rest.split(":")]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def warning_seconds(grace: float, time: int | str | None) -> int:
    """How long before its limit a job is signalled. A short job keeps most of its time for training."""
    limit = 0 if time is None else limit_seconds(time)
    return max(1, int(min(grace, limit / 4 if limit else grace, _LONGEST_WARNING)))


def render(
    resources: Resources,
    command: Sequence[str],
    *,
    name: str,
    folder: str,
    log: str,
    grace: float,
    environment: Mapping[str, str],
    ranks: int = 1,
) -> str:
    """`log` is a pattern for sbatch's --output. `ranks` is for each node."""
    processes = max(ranks, resources.gpu_count)
    options = {
        "job-name": resources.job_name or name,
        "partition": resources.partition,
        "account": resources.account,
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "gres": f"gpu:{resources.gpus}" if resources.gpu_count else None,
        "cpus-per-task": resources.cpus,
        # A task gets one CPU by default. Unlike --cpus-per-task, this does not lower a site's larger default.
        "mincpus": processes if resources.cpus is None and processes > 1 else None,
        "mem": resources.memory,
        "time": resources.time,
        "array": resources.array,
        "chdir": folder,
        "output": log,
        "open-mode": "append",
        "export": "ALL",
        "signal": f"B:USR1@{warning_seconds(grace, resources.time)}",
    }
    directives = [f"--{key}={_quoted(str(value))}" for key, value in options.items() if value is not None]
    directives += ["--requeue", *map(_other_directive, resources.sbatch)]
    lines = ["#!/bin/bash", *(f"#SBATCH {directive}" for directive in directives), ""]
    if resources.setup:
        lines += ["set -e", *resources.setup, ""]
    lines += [f"export {shlex.quote(key)}={_shell_word(value)}" for key, value in environment.items()]
    # With exec, signals reach the supervisor and not a shell that they would kill.
    return "\n".join([*lines, f"exec {' '.join(map(_shell_word, command))}", ""])


def overriding_variables(script: str) -> list[str]:
    """sbatch lets these override the script's directives, and sites often set them as defaults."""
    options = re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE)
    return [f"SBATCH_{_VARIABLE_SPELLINGS.get(name, name).replace('-', '_').upper()}" for name in options]


def exports_everything(script: str) -> bool:
    """Whether the job gets all of sbatch's variables. The last directive counts."""
    names = re.findall(r'^#SBATCH --export="?([^"\n]*)', script, re.MULTILINE)[-1]
    return "ALL" in names.upper().split(",")


def _other_directive(option: str) -> str:
    found = re.fullmatch(r"(--?[\w-]+)(?:([= ])(.*))?", option, re.DOTALL)
    if found is None:
        raise ValueError(f"{option!r} is not an sbatch option. Write it like --qos=long.")
    name, separator, value = found.groups()
    return f"{name}{'=' if name.startswith('--') else ' '}{_quoted(value)}" if separator else name


def _quoted(value: str) -> str:
    """Quote a directive's value by sbatch's rules, which differ from the shell's."""
    if not value.isprintable():
        raise ValueError(f"{value!r} cannot be given to sbatch, because it holds a control character.")
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _shell_word(word: str) -> str:
    parts = enumerate(word.split("\0"))
    return "".join(f'"${{{part}?}}"' if at % 2 else _shell_text(part) for at, part in parts if part) or "''"


def _shell_text(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    # sbatch refuses a script with DOS line ends, and bytes that are not text could not be printed.
    raw = text.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in raw) + "'"
