"""What Hydra says about the job that it is running in this process."""

import os
import pathlib
import sys
from typing import Any


def running_job() -> Any:
    """Hydra's own part of the config, or None outside a job."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    job = module.HydraConfig.get()
    return job if job.mode is not None and "output_dir" in job.runtime else None


def in_multirun() -> bool:
    return (job := running_job()) is not None and bool(job.mode.name == "MULTIRUN")


def is_timestamped(path: str | os.PathLike[str]) -> bool:
    """Whether `path` lies in the job's output folder, and the next start will get another such folder."""
    if (job := running_job()) is None:
        return False
    from omegaconf import OmegaConf

    named: Any = OmegaConf.to_container(job.sweep if in_multirun() else job.run)
    output = pathlib.Path(job.runtime.output_dir).resolve()
    return "${now:" in str(named["dir"]) and pathlib.Path(path).resolve().is_relative_to(output)


def original_folder() -> str:
    """The working folder in which the command was given, before any `hydra.job.chdir`."""
    if (job := running_job()) is not None:
        return str(job.runtime.cwd)
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted.
        return os.curdir


def config_folders() -> list[str]:
    """The folders from which Hydra composed the job's config."""
    sources = job.runtime.config_sources if (job := running_job()) is not None else ()
    return [str(source.path) for source in sources if source.schema == "file"]


def lasting_path(path: str) -> str:
    """Resolve a relative path against the original working folder, if the current one is timestamped."""
    if os.path.isabs(os.path.expanduser(path)) or not is_timestamped("."):
        return path
    return os.path.join(original_folder(), path)
