"""Beaker's variables, and the settings that its client library will use."""

import os
import pathlib
from typing import Any, NamedTuple

from determined_lite._internal.schedulers.rank_layout import Environment

VARIABLE_PREFIXES = ("BEAKER_",)
RECORDED_VARIABLES = ("BEAKER_WORKLOAD_ID", "BEAKER_EXPERIMENT_ID", "BEAKER_TASK_ID", "BEAKER_JOB_ID")


class ClientSettings(NamedTuple):
    address: str
    has_token: bool


def task_id(environment: Environment = os.environ) -> str | None:
    return environment.get("BEAKER_TASK_ID") or None


def job_id(environment: Environment = os.environ) -> str:
    """Beaker makes a new job each time it starts a task."""
    return environment.get("BEAKER_JOB_ID", "")


def workload_id() -> str | None:
    return os.environ.get("BEAKER_WORKLOAD_ID") or os.environ.get("BEAKER_EXPERIMENT_ID") or None


def in_session() -> bool:
    return os.environ.get("BEAKER_JOB_KIND", "batch") != "batch"


def in_batch_job() -> bool:
    """False in an interactive session, which also has a workload."""
    return workload_id() is not None and not in_session()


def client_settings() -> ClientSettings:
    """Raises `ValueError` if the config file is malformed, or was named and does not exist."""
    config = _read_config()
    return ClientSettings(
        address=os.environ.get("BEAKER_ADDR") or config.get("agent_address") or "https://beaker.org",
        has_token=bool(os.environ.get("BEAKER_TOKEN") or config.get("user_token")),
    )


def _read_config() -> dict[str, Any]:
    named = os.environ.get("BEAKER_CONFIG")
    path = pathlib.Path(named or os.path.expanduser("~/.beaker/config.yml"))
    if not os.path.isfile(path):
        if named:
            # The library would ignore the missing file and contact the public service.
            raise ValueError(f"BEAKER_CONFIG names {path}, which does not exist. Correct or unset it.")
        return {}
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        config = YAML(typ="safe").load(path)
    except (YAMLError, ValueError):
        config = None  # The parser's message would quote the file, which holds a token.
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a Beaker config file. It must be a YAML mapping.")
    return config
