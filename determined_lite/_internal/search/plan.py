"""The plan that workers and trials follow, and the config in the form that the log stores."""

import copy
import hashlib
import shlex
from typing import TYPE_CHECKING, Any, NamedTuple

from determined_lite._internal.record.runs import hparams
from determined_lite._internal.search.searchers import asha
from determined_lite._internal.search.searchers.asha import Bracket
from determined_lite._internal.util import secret_rules, secrets

if TYPE_CHECKING:
    from determined_lite._internal.search.config import Searcher
    from determined_lite._internal.search.loading import ExperimentFile

# The keys that drive a Trial class.
TRIAL_KEYS = (
    *("min_validation_period", "min_checkpoint_period", "scheduling_unit", "checkpoint_policy"),
    *("perform_initial_validation", "records_per_epoch", "optimizations", "profiling"),
)
# These have no effect here, but a Trial's code and Determined's client may read them.
_PASSED_ON = {
    "bind_mounts": [],
    "debug": False,
    "description": None,
    "labels": [],
    "project": "",
    "workspace": "",
}
_REPLACEMENTS_PER_TRIAL = 5
_FEWEST_REPLACEMENTS = 20


class Plan(NamedTuple):
    metric: str
    smaller_is_better: bool
    brackets: list[Bracket]
    divisor: float
    time_metric: str | None  # of the rungs
    unit: str | None  # of operations
    length: int | None  # of a trial's only operation; None where there is one for each rung
    replacements: int  # the most InvalidHP trials that are replaced
    observes: bool  # whether the sampler learns from results

    @classmethod
    def stored(cls, fields: dict[str, Any]) -> "Plan":
        plan = cls(**fields)
        return plan._replace(brackets=[Bracket(*bracket) for bracket in plan.brackets])

    @property
    def trials(self) -> int:
        return sum(bracket.trials for bracket in self.brackets)

    def score(self, value: float | None) -> float:
        return asha.score_of(value, self.smaller_is_better)


def make_plan(file: "ExperimentFile", earlier: Plan | None = None) -> Plan:
    """The brackets of an `earlier` plan stay, so that raising `max_trials` keeps their scores comparable."""
    searcher = file.config.searcher
    trials = searcher.max_trials or (file.space.grid_size() if searcher.name == "grid" else 1)
    unit, length = searcher.length or (None, None)
    time_metric = searcher.time_metric or unit or "steps_completed"
    if searcher.halves:
        brackets = _brackets(searcher, trials, searcher.max_time or length or 1, earlier)
        if not (searcher.max_time and length):
            unit, length = time_metric if time_metric in ("batches", "epochs", "records") else None, None
    else:
        brackets = [Bracket([], trials, searcher.max_concurrent_trials or trials)]
    return Plan(
        metric=searcher.metric,
        smaller_is_better=searcher.smaller_is_better,
        brackets=brackets,
        divisor=searcher.divisor,
        time_metric=time_metric if searcher.halves else None,
        unit=unit,
        length=length,
        replacements=max(_REPLACEMENTS_PER_TRIAL * trials, _FEWEST_REPLACEMENTS)
        if searcher.max_trials
        else 0,
        observes=searcher.sampler == "tpe",
    )


def _brackets(searcher: "Searcher", trials: int, max_time: int, earlier: Plan | None) -> list[Bracket]:
    divisor, concurrency = searcher.divisor, searcher.max_concurrent_trials
    if searcher.num_rungs:
        concurrency = concurrency or min(int(divisor ** (searcher.num_rungs - 1)), trials)
        return [Bracket(asha.rung_times(searcher.num_rungs, divisor, max_time), trials, concurrency)]
    counts = (
        [len(bracket.rungs) for bracket in (earlier.brackets if earlier else ())]
        or sorted(searcher.bracket_rungs, reverse=True)
        or asha.rung_counts(searcher.mode, searcher.max_rungs, divisor, max_time, trials)
    )
    shares = asha.split_trials(counts, divisor, trials)
    return [
        Bracket(asha.rung_times(count, divisor, max_time), share, limit)
        for count, share, limit in zip(
            counts, shares, asha.split_concurrency(shares, divisor, concurrency), strict=True
        )
    ]


def recorded_config(file: "ExperimentFile") -> dict[str, Any]:
    """The keys that are compared when an experiment is continued, without secrets."""
    config = file.config
    recorded = config.model_dump(
        include={"searcher", "hyperparameters", "resources", "reproducibility", "max_restarts", "data"}
        | set(TRIAL_KEYS)
    )
    recorded["hyperparameters"] = _masked_ranges(recorded["hyperparameters"])
    recorded["entrypoint"] = _masked_command(config.entrypoint)
    recorded["checkpoint_storage"] = {
        key: value for key, value in config.checkpoint_storage if key.startswith("save_")
    }
    values: dict[str, list[str]] = {}
    for device in ("cpu", "cuda", "rocm"):
        for name, value in config.environment.variables(device):
            values.setdefault(name, []).append(value)
    recorded = hparams.for_record(recorded)
    recorded["environment"] = {
        "environment_variables": {
            name: _fingerprint(file.name, name, found) for name, found in values.items()
        }
    }
    return recorded


def passed_on(file: "ExperimentFile") -> dict[str, Any]:
    return {key: file.as_typed.get(key) or default for key, default in _PASSED_ON.items()}


def stored_config(about: dict[str, Any]) -> dict[str, Any]:
    """A stored experiment's config in Determined's shape, with secrets masked."""
    config = {"name": about["name"], **_PASSED_ON, **about.get("passed_on", {}), **about["config"]}
    return copy.deepcopy({**config, "reproducibility": {"experiment_seed": about["seed"]}})


def _masked_ranges(tree: dict[str, Any]) -> dict[str, Any]:
    """Mask by the hyperparameter's name, since the keys `val` and `vals` never look secret."""
    masked = {}
    for name, node in tree.items():
        if "type" not in node:
            masked[name] = _masked_ranges(node)
        elif node["type"] == "const":
            masked[name] = node["val"]
        else:
            masked[name] = {**node, "vals": secrets.mask(node["vals"], name)} if "vals" in node else node
    return masked


def _masked_command(entrypoint: str | list[str]) -> str:
    try:
        words = shlex.split(entrypoint) if isinstance(entrypoint, str) else entrypoint
    except ValueError:
        words = str(entrypoint).split()
    return " ".join(secrets.mask_arguments(words))


def _fingerprint(experiment: str, name: str, values: list[str]) -> str:
    """Hash the value, as it may be a secret. One named like a secret is masked, so that it may change."""
    text = "\0".join(values)
    if secret_rules.is_secret(name, text):
        return secrets.MASK
    salt = f"{experiment}\0{name}".encode()
    public = secret_rules.mask_all_url_parts(text).encode()
    return "hash " + hashlib.pbkdf2_hmac("sha256", public, salt, 10_000, 3).hex()
