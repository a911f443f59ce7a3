"""`determined_lite.testing.Ranks`, with name look-ups switched off."""

import re

from determined_lite import testing
from determined_lite.testing._ranks import free_port, launcher_environment

__all__ = [
    "NO_DNS",
    "Ranks",
    "free_port",
    "launcher_environment",
    "rank_outcomes",
    "run_ranks",
    "without_dns_warning",
]

# torch looks up a name for each store connection, even on loopback, and a lost DNS query costs 5 s.
# This setting sends none. torch then prints one warning, which says nothing about the code under test.
NO_DNS = {"RES_OPTIONS": "attempts:0"}


def without_dns_warning(output):
    return re.sub(r".*The hostname of the client socket cannot be retrieved.*\n", "", output)


def _without_dns(env):
    return lambda rank: {**NO_DNS, **((env(rank) if callable(env) else env) or {})}


class Ranks(testing.Ranks):
    def __init__(self, *arguments, env=None, **options):
        super().__init__(*arguments, env=_without_dns(env), **options)

    def output(self, rank=None):
        return without_dns_warning(super().output(rank))


def run_ranks(*arguments, env=None, **options):
    return testing.run_ranks(*arguments, env=_without_dns(env), **options)


def rank_outcomes(*arguments, timeout=60, **options):
    """Run `Ranks` to any end, and return each rank's `Outcome`."""
    with Ranks(*arguments, **options) as job:
        return job.wait(timeout)
