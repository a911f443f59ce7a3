"""The environment variables that govern how ranks meet and how patient they are."""

import dataclasses

from determined_lite._variables import read_seconds
from determined_lite.ranks._layout import Environment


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
