"""Makes a changed setting of an optimizer or scheduler take effect, although loading overwrites it.

A checkpoint records how the script had built these objects. What a later start builds differently is the
user's change. Everything else is training's own progress, and stays as it was loaded.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.state import kinds, tree
from determined_lite._internal.state.training import first_seen, schedules, wrappers
from determined_lite._internal.state.training.comparison import describe, differences, merged, plain
from determined_lite._internal.state.training.schedules import Values

# Schedulers compute the current rate and momentum from these settings of a group.
_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"}
_MOMENTUM = {"momentum", "betas"}
_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "T_cur", "T_i"}
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_DERIVED = {"base_lrs", "initial_lr", "best", "mode_worse", "default_min_lr"}
# An optimizer that began without one of these settings lacks the running value that it needs.
_NEEDS = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg"}
_ADVICE = (
    "Build it as before and set the new value after loading, or start a new run and take only the weights "
    "with warm_start."
)


def has_settings(value: Any) -> bool:
    return kinds.is_optimizer(value) or _is_scheduler(wrappers.inner_scheduler(value))


class Built:
    """Optimizers and schedulers as the script built them. Make this before anything is loaded into them.

    Attributes:
        record: JSON for each name. Store it with every checkpoint, and give it to a later start's `apply`.
    """

    def __init__(self, objects: Mapping[str, Any], hparams: Mapping[str, Any] | None = None) -> None:
        """Objects of other kinds are ignored. A scheduler's function may read the run's `hparams`."""
        self._objects = [value for value in objects.values() if has_settings(value)]
        optimizers = {n: wrappers.inner_optimizer(o) for n, o in objects.items() if kinds.is_optimizer(o)}
        found = {name: wrappers.inner_scheduler(value) for name, value in objects.items()}
        found = {name: value for name, value in found.items() if _is_scheduler(value)}
        inner = [part for each in found.values() for part in list(schedules.parts(each))[1:]]
        self._plans = {id(optimizer): _Plan(optimizer, name) for name, optimizer in optimizers.items()}
        for name, scheduler in found.items():
            if not any(scheduler is part for part in inner):
                optimizer = wrappers.inner_optimizer(scheduler.optimizer)
                self._plans.setdefault(id(optimizer), _Plan(optimizer, None)).add(
                    name, scheduler, hparams or {}
                )
        self.record = {name: record for plan in self._plans.values() for name, record in plan.records()}

    def apply(
        self, earlier: Mapping[str, Any], *, loaded: Collection[str] | None = None, warm: bool = False
    ) -> str | None:
        """Put the script's changes into the loaded objects. Returns a line that names them, if any.

        Args:
            earlier: The checkpoint's `record`. A name that it lacks stays as loaded. For a name with the
                value None, the earlier settings are unknown and all that the script builds now wins.
            loaded: The names that were loaded. By default, all.
            warm: This is the start of another run.

        Raises:
            StateMismatch: What follows from a change cannot be worked out.
        """
        return announcement(
            self.changes(earlier, self.record.keys() if loaded is None else loaded, warm=warm)
        )

    def changes(self, earlier: Mapping[str, Any], loaded: Collection[str], *, warm: bool) -> list[str]:
        """Do as `apply`, and return the parts of its line."""
        return [text for plan in self._plans.values() if (text := plan.apply(earlier, loaded, warm))]

    def covers(self, objects: Iterable[Any]) -> bool:
        """False once the script has made an optimizer or scheduler that the record does not describe."""
        known = set(map(id, self._objects))
        return all(id(value) in known for value in objects if has_settings(value))

    def may_follow(self, name: str, hparams: Mapping[str, tuple[Any, Any]]) -> bool:
        """Whether changed hparams may have changed an object whose earlier settings were not recorded."""
        values = _decoded(self.record[name])
        if not isinstance(values, list):  # A schedule's length is often computed from several hparams.
            return bool(hparams)
        words = {hparam.rpartition(".")[2].replace("learning_rate", "lr") for hparam in hparams}
        numbers = [new for _, new in hparams.values() if isinstance(new, float) and new]
        return any(key in words or value in numbers for group in values for key, value in group.items())


def announcement(changes: list[str]) -> str | None:
    return f"Changed settings take effect: {'; '.join(changes)}." if changes else None


class _Plan:
    """One optimizer and its schedulers."""

    def __init__(self, optimizer: Any, name: str | None) -> None:
        self._optimizer, self._name = optimizer, name
        self._names: list[str] = []
        self._schedulers: list[Any] = []
        self._fingerprints: list[str] = []
        self._built = Values(first_seen.remember(optimizer, schedules.groups_of(optimizer)), [])

    def add(self, name: str, scheduler: Any, hparams: Mapping[str, Any]) -> None:
        self._names.append(name)
        self._schedulers.append(scheduler)
        now = schedules.copied(scheduler.state_dict()), schedules.fingerprint(scheduler, hparams)
        state, fingerprint = first_seen.remember(scheduler, now)
        self._fingerprints.append(fingerprint)
        self._built.states.append(state)

    def records(self) -> Iterator[tuple[str, Any]]:
        encode = tree.Encoder((), lambda *_: None).encode
        if self._name is not None:
            yield self._name, {"values": encode(plain(self._built.groups))}
        for name, state, fingerprint in zip(self._names, self._built.states, self._fingerprints, strict=True):
            yield name, {"values": encode(plain(state)), "fingerprint": fingerprint}

    def apply(self, earlier: Mapping[str, Any], loaded: Collection[str], warm: bool) -> str | None:
        has_optimizer, has_schedule = self._name in loaded, any(name in loaded for name in self._names)
        if not has_optimizer and not has_schedule:
            return None
        if not has_optimizer:
            self._take_rates_from_schedulers()
        saved = schedules.read(self._optimizer, self._schedulers)
        old, is_known = self._earlier(earlier, loaded)
        if not has_schedule and (warm or self._names or self._lost_its_scheduler(earlier)):
            # The loaded rate belongs to a schedule that does not continue here.
            groups = merged(plain((old if is_known else saved).groups), self._built.groups, saved.groups)
            for group, built in zip(groups, self._built.groups, strict=False):
                group.update({key: built[key] for key in built.keys() & {*_SCHEDULED, *_MOMENTUM}})
            result = Values(groups, saved.states)
            changes = describe(self._name, saved.groups, groups)
        else:
            changes = self._changes(old)
            if is_known and not changes:
                return None
            result = self._follow(old if is_known else None, saved, changes)
            changes = changes or self._describe_result(saved, result)
        schedules.write(self._optimizer, self._schedulers, result)
        if not changes:
            return None
        self._adapt_running_values()
        rates = dict.fromkeys(f"{float(group['lr']):.6g}" for group in result.groups if "lr" in group)
        return ", ".join(changes) + (f", and the learning rate is now {', '.join(rates)}" if rates else "")

    def _lost_its_scheduler(self, earlier: Mapping[str, Any]) -> bool:
        record = earlier.get(self._name or "")
        groups = _decoded(record) if record else []
        return any("initial_lr" in group for group in groups) and "initial_lr" not in self._built.groups[0]

    def _describe_result(self, saved: Values, result: Values) -> list[str]:
        changes = describe(self._name or self._names[0], saved.groups, result.groups)
        for name, before, after in zip(self._names, saved.states, result.states, strict=True):
            changes += describe(name, before, after, _PROGRESS | _DERIVED)
        return changes

    def _take_rates_from_schedulers(self) -> None:
        """Most schedulers compute each rate from the optimizer's last one."""
        latest = max(self._schedulers, key=schedules.position)
        groups = [{"lr": rate} for rate in getattr(latest, "_last_lr", ())]
        schedules.write(self._optimizer, [], Values(groups, []))

    def _earlier(self, earlier: Mapping[str, Any], loaded: Collection[str]) -> tuple[Values, bool]:
        """How the objects were built then, and whether that is enough to repeat their schedule."""
        values, is_known = [], True
        fingerprints = [None, *self._fingerprints]
        built = [self._built.groups, *self._built.states]
        for name, now, fingerprint in zip([self._name, *self._names], built, fingerprints, strict=True):
            record = earlier.get(name, {}) if name is not None and name in loaded else {}
            if record is None or record.get("fingerprint", fingerprint) != fingerprint:
                is_known = False
            then = _decoded(record) if record else plain(now)
            values.append(merged(plain(now), then, now))
        old = Values(values[0], values[1:])
        if self._name not in loaded and plain(old.states) != plain(self._built.states):
            is_known = False
        return old, is_known

    def _changes(self, old: Values) -> list[str]:
        # A script may start its scheduler at the resumed step, which gives it another rate too.
        starts_later = any(
            path[-1] == "last_epoch" for path, _, _ in differences(old.states, self._built.states)
        )
        ignored = {"lr", *_MOMENTUM} if starts_later else set()
        changes = describe(self._name, old.groups, self._built.groups, ignored)
        for name, then, now in zip(self._names, old.states, self._built.states, strict=True):
            changes += describe(name, then, now, _PROGRESS | (_DERIVED if changes else set()))
        return changes

    def _follow(self, old: Values | None, saved: Values, changes: list[str]) -> Values:
        """The values that training would have reached with the new settings."""
        new = self._built
        if old is not None and not self._changes_schedule(old):
            return Values(merged(plain(old.groups), new.groups, saved.groups), saved.states)
        try:
            then, now, is_explained = self._replay_both(old, saved)
        except Exception as error:
            raise self._refusal(changes, f"stepping the new schedule failed with {error!r}") from error
        if old is None:
            # The saved counters stay, since a replay does not see the metrics that they depend on.
            states = [
                {**state, **{key: before[key] for key in _PLATEAU_PROGRESS if key in before}}
                if schedules.is_plateau(scheduler)
                else state
                for scheduler, state, before in zip(self._schedulers, now.states, saved.states, strict=True)
            ]
            return saved if _is_close(now, saved) else Values(now.groups, states)
        result = Values(*merged(plain(list(then)), list(now), list(saved)))
        if not is_explained:
            self._scale(old, then, now, saved, result, changes)
        return result

    def _changes_schedule(self, old: Values) -> bool:
        in_groups = any(path[1] in _SCHEDULED for path, _, _ in differences(old.groups, self._built.groups))
        return in_groups or plain(old.states) != plain(self._built.states)

    def _replay_both(self, old: Values | None, saved: Values) -> tuple[Values, Values, bool]:
        """Step the old and the new schedule to the saved step, and say if the old gives the saved rates."""
        if foreign := [each for each in self._schedulers if not kinds.is_scheduler(each)]:
            raise TypeError(f"{type(foreign[0]).__name__} is no torch scheduler")
        positions = [schedules.position(scheduler) for scheduler in self._schedulers]
        stepped = [i for i, scheduler in enumerate(self._schedulers) if not schedules.is_plateau(scheduler)]
        plateaus = [i for i in range(len(positions)) if i not in stepped]
        # No state says in which order several schedulers were stepped, so look for one that fits.
        for order in itertools.permutations(stepped):
            steps = [(index, positions[index]) for index in order]
            then = self._replay(old or self._built, steps)
            for index in plateaus:
                steps.append((index, schedules.count_reductions(self._schedulers[index], saved.groups) or 0))
                then = self._replay(old or self._built, steps)
            if is_explained := schedules.same_rates(then.groups, saved.groups):
                break
        return then, then if old is None else self._replay(self._built, steps), is_explained

    def _replay(self, start: Values, steps: list[tuple[int, float]]) -> Values:
        schedules.write(self._optimizer, self._schedulers, start)
        for index, position in steps:
            schedules.advance(self._schedulers[index], position)
        return schedules.read(self._optimizer, self._schedulers)

    def _scale(
        self, old: Values, then: Values, now: Values, saved: Values, result: Values, changes: list[str]
    ) -> None:
        """The script sets rates itself. They can follow a new base rate, but not a new schedule."""
        if describe("", old.states, self._built.states, _PROGRESS | _DERIVED):
            raise self._refusal(changes, "the saved rate does not follow from the earlier schedule alone")
        for before, after, reached, group in zip(
            then.groups, now.groups, saved.groups, result.groups, strict=True
        ):
            if schedules.same_rates([after], [reached]):  # The script now builds it at the rate it had set.
                group["lr"] = reached["lr"]
            elif float(before["lr"]):
                group["lr"] = float(reached["lr"]) * (float(after["lr"]) / float(before["lr"]))

    def _adapt_running_values(self) -> None:
        optimizer = wrappers.local_optimizer(self._optimizer)
        needs = _NEEDS | ({"momentum": "momentum_buffer"} if type(optimizer).__name__ == "RMSprop" else {})
        for group, local in zip(self._optimizer.param_groups, optimizer.param_groups, strict=True):
            for parameter in local["params"]:
                state = optimizer.state.get(parameter) or {}
                for setting, value in needs.items():
                    if group.get(setting) and "step" in state and value not in state:
                        raise errors.StateMismatch(
                            f"{self._name} is now built with {setting}={group[setting]!r}, which needs a "
                            "running value that the checkpoint lacks. Build it as before, or start a new run "
                            "and take only the weights with warm_start."
                        )
                if (group.get("fused") or group.get("capturable")) and kinds.is_tensor(state.get("step")):
                    state["step"] = state["step"].to(parameter.device)

    def _refusal(self, changes: list[str], cause: str) -> errors.StateMismatch:
        return errors.StateMismatch(
            f"The script changed {', '.join(changes) or 'its schedule'}, and the learning rate that follows "
            f"cannot be worked out: {cause}. {_ADVICE}"
        )


def _decoded(record: Mapping[str, Any]) -> Any:
    return tree.decode(record["values"], lambda *_: None)


def _is_scheduler(value: Any) -> bool:
    """Include the schedulers of libraries such as timm, which have a base class of their own."""
    is_named_so = any("Scheduler" in kind.__name__ for kind in type(value).__mro__)
    return is_named_so and kinds.is_stateful(value) and kinds.is_optimizer(getattr(value, "optimizer", None))


def _is_close(values: Values, others: Values) -> bool:
    """Whether two schedules differ only in their counters and by rounding."""
    return (
        schedules.same_rates(values.groups, others.groups)
        and not describe("", values.groups, others.groups, {"lr"})
        and not describe("", values.states, others.states, {*_PROGRESS, *_PLATEAU_PROGRESS})
    )
