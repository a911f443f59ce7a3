"""The environment variables that govern how ranks meet and how patient they are."""

import dataclasses

from determined_lite._internal.schedulers.rank_layout import Environment
from determined_lite._internal.util.variables import read_seconds


@dataclasses.dataclass(frozen=True)
class Settings:
    secret: str = dataclasses.field(repr=False)
    join_timeout: float
    warning_interval: float
    network_timeout: float

    @classmethod
    def read(cls, environment: Environment) -> "Settings":
        return cls(
            secret=environment.get("DET_LITE_JOB_SECRET", ""),
            join_timeout=read_seconds(environment, "DET_LITE_JOIN_TIMEOUT", 900),
            warning_interval=read_seconds(environment, "DET_LITE_SLOW_RANK_WARNING", 60),
            network_timeout=read_seconds(environment, "DET_LITE_NETWORK_TIMEOUT", 30),
        )
