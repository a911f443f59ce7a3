"""Follows one script's training objects from `resume()` to each `save()`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from determined_lite._internal.state import generators, kinds, tree
from determined_lite._internal.state.handlers.restore import Restore
from determined_lite._internal.state.handlers.stateful import current_value
from determined_lite._internal.state.overlap import Overlap
from determined_lite._internal.state.saved import SavedEntry
from determined_lite._internal.state.training import (
    buffers,
    ddp,
    first_format,
    gradients,
    hparams,
    left_out,
    names,
    settings,
    wrappers,
)
from determined_lite._internal.state.training.modes import Modes
from determined_lite._internal.state.training.unoptimized import Unoptimized

Changes = Mapping[str, tuple[Any, Any]]  # the old and new value of each hparam that changed


class Loop:
    """Its hooks on the script's objects last until `close()`."""

    def __init__(self) -> None:
        self.overlap = Overlap()  # of the latest save
        self._built = settings.Built({})
        self._members: dict[str, dict[str, Any]] = {}  # optimizers and schedulers inside other entries
        self._groups_before: dict[str, Any] = {}
        self._copies: dict[str, hparams.Copies] = {}
        self._modes: dict[str, Modes] = {}
        self._markers: dict[Any, gradients.Marker] = {}
        self._unoptimized: dict[str, Unoptimized] = {}
        self._undo: list[Callable[[], None]] = []

    def begin(self, targets: Mapping[str, Any], run_hparams: Mapping[str, Any]) -> None:
        """Note how the script built its objects. Call this at every start, before anything is loaded."""
        for name, target in targets.items():
            if wrappers.is_zero(target) and target._overlap_with_ddp:
                raise TypeError(
                    f"{tree.show((name,))} has overlap_with_ddp=True. It then skips its first steps in every "
                    "process, and has no state to load until after them. Build it without that option."
                )
            if (
                hparams.may_have_copies(run_hparams)
                and name not in self._copies
                and _may_copy_hparams(target)
            ):
                self._copies[name] = hparams.find_copies(current_value(target), run_hparams)
        everything = _with_parts(targets)
        for target in everything.values():
            if kinds.is_module(target):
                buffers.note_built(target)
                self._undo += [hook.remove for hook in generators.follow_rnn_dropout(target)]
        self._members = {name: _members(name, targets) for name in targets}
        members = {name: each for found in self._members.values() for name, each in found.items()}
        self._groups_before = {name: _groups_of(each) for name, each in members.items()}
        self._built = settings.Built({**targets, **members}, run_hparams)
        self._watch(everything, _parameters(everything), is_untrained=True)

    def plan_overlap(self, targets: Mapping[str, Any]) -> None:
        """Let the save that begins now copy the weights and optimizer state of `targets` later."""
        self.overlap.close()
        self.overlap = Overlap(_with_parts(targets).values())

    def describe(self, targets: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """JSON to store beside the value of each entry."""
        everything = _with_parts(targets)
        by_entry = _parameters(everything)
        self._watch(everything, by_entry, is_untrained=False)
        known = {name: each for entry in targets for name, each in by_entry[entry].items()}
        members = {name: _members(name, targets) for name in targets}
        objects = [*targets.values(), *(each for found in members.values() for each in found.values())]
        records = self._built.record if self._built.covers(objects) else {}
        described = {}
        for name, target in targets.items():
            fields = {"built": records.get(name), "hparams": self._copies.get(name)}
            fields["members"] = {each: records[each] for each in members[name] if each in records} or None
            if kinds.is_optimizer(target):
                fields["names"] = names.of_optimizer(target, known)
                marker = self._markers.get(wrappers.inner_optimizer(target))
                fields["gradients_outlast_steps"] = (marker and marker.outlast_steps) or None
            fields |= self._describe_model(name, target, by_entry[name])
            fields["parts"] = {
                key: self._describe_model(key, part, by_entry[key])
                for key, part in _parts(name, targets).items()
                if kinds.is_module(part)
            } or None
            described[name] = {key: value for key, value in fields.items() if value is not None}
        return described

    def unoptimized_gradients(self, name: str, targets: Mapping[str, Any]) -> dict[str, Any]:
        """What an entry has accumulated outside the state's optimizers. Call this after `describe()`."""
        models = (self._unoptimized.get(key) for key in (name, *_parts(name, targets)))
        return {key: each for model in filter(None, models) for key, each in model.accumulated().items()}

    def _describe_model(self, name: str, target: Any, parameters: Mapping[str, Any]) -> dict[str, Any]:
        fields = {"modes": self._modes[name].describe(parameters)} if name in self._modes else {}
        orders = ddp.describe(parameters) if kinds.is_module(target) else None
        return fields | ({"ddp": orders} if orders else {})

    def keep_hparams(self, restores: Sequence[Restore], changed: Changes) -> list[str]:
        """Call this before the entries are loaded. Returns what it keeps, in words."""
        kept = []
        for restore in restores:
            saved, now = restore.saved, self._copies.get(restore.saved.name, [])
            earlier = saved.content.get("hparams", hparams.assume_copies(now, changed))
            for path, (old, new) in hparams.changed_copies(earlier, now, saved).items():
                restore.kept[path] = new
                kept.append(f"{'.'.join(map(str, path))} of {saved.name} from {_shown(old)} to {_shown(new)}")
        return kept

    def apply_settings(self, restores: Sequence[Restore], changed: Changes, *, warm: bool) -> list[str]:
        """Call this after the entries are loaded. Returns the changes in words."""
        earlier, loaded = {}, []
        for restore in restores:
            name, content = restore.saved.name, restore.saved.content
            if "built" in content:
                earlier[name] = content["built"]
            elif warm or (name in self._built.record and self._built.may_follow(name, changed)):
                earlier[name] = None
            earlier |= content.get("members", {})
            # An optimizer gets a new list of groups when it is loaded, which its owner may not have done.
            members = self._members[name].items()
            loaded += [name, *(n for n, each in members if _groups_of(each) is not self._groups_before[n])]
        return self._built.changes(earlier, loaded, warm=warm)

    def apply_settings_to(self, loaded: Sequence[str]) -> list[str]:
        """As `apply_settings`, after a warm start that has called the entries' `load_state_dict` itself."""
        return self._built.changes(dict.fromkeys(loaded), loaded, warm=True)

    def restore(self, restores: Sequence[Restore]) -> None:
        """Restore what lies outside the entries' values. A warm start takes none of it."""
        optimizers = [restore for restore in restores if kinds.is_optimizer(restore.target)]
        targets = {restore.saved.name: restore.target for restore in restores}
        for restore in restores:
            name = restore.saved.name
            for key, target in {name: restore.target, **_parts(name, targets)}.items():
                self._restore_model(restore.saved, key, target)
        everything = _with_parts(targets)
        self._watch_unoptimized(everything, _parameters(everything))  # Loading may have changed them.
        accumulated = {
            name: each for restore in restores for name, each in restore.unoptimized_gradients().items()
        }
        for model in self._unoptimized.values():
            model.restore(accumulated)
        for restore in optimizers:
            saved = restore.saved
            if marker := self._markers.get(wrappers.inner_optimizer(restore.target)):
                marker.outlast_steps = bool(saved.content.get("gradients_outlast_steps"))
            first_format.warn_of_losses(
                saved.name, restore.target, saved.content, is_alone=len(optimizers) == 1
            )

    def _restore_model(self, saved: SavedEntry, name: str, target: Any) -> None:
        """`name` is that of the entry, or of one of its parts."""

        def fields(entry: Mapping[str, Any]) -> Any:
            return entry if name == saved.name else entry.get("parts", {}).get(name, {})

        parameters, own = names.parameters_in({name: target}), fields(saved.content)
        for first in own.get("ddp", {}).keys() & parameters.keys():
            # The ranks of a DDP must agree on its buckets, whatever order each of them saw.
            rank = ddp.first_rank(parameters[first]) % saved.reader.index.world_size
            orders = fields(saved.reader.rank(rank).entries.get(saved.name, {})).get("ddp", {})
            ddp.restore({first: parameters[first]}, orders)
        if "modes" in own and name in self._modes:
            self._modes[name].restore(parameters, own["modes"])

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._built, self.overlap = settings.Built({}), Overlap()
        for held in (self._members, self._groups_before, self._modes, self._markers, self._unoptimized):
            held.clear()

    def _watch(
        self, targets: Mapping[str, Any], parameters: Mapping[str, Mapping[str, Any]], *, is_untrained: bool
    ) -> None:
        for name, target in targets.items():
            is_new = name not in self._modes or self._modes[name].target is not target
            if is_new and (parameters[name] or kinds.is_module(target)):
                self._modes[name] = Modes(target, parameters[name], is_untrained=is_untrained)
            if kinds.is_optimizer(target):
                self._watch_steps(wrappers.inner_optimizer(target))
        self._watch_unoptimized(targets, parameters)

    def _watch_unoptimized(
        self, targets: Mapping[str, Any], parameters: Mapping[str, Mapping[str, Any]]
    ) -> None:
        optimizers = filter(kinds.is_optimizer, targets.values())
        optimized = {id(each) for optimizer in optimizers for each in gradients.parameters_of(optimizer)}
        for name in targets:
            if parameters[name] and name not in self._unoptimized:
                self._unoptimized[name] = Unoptimized()
                self._undo.append(self._unoptimized[name].close)
            if name in self._unoptimized:
                self._unoptimized[name].watch(parameters[name], optimized)

    def _watch_steps(self, optimizer: Any) -> None:
        # Some wrappers derive from torch's class without calling its constructor.
        if optimizer in self._markers or "_optimizer_step_post_hooks" not in vars(optimizer):
            return
        self._markers[optimizer] = marker = gradients.Marker()
        uncompiled = kinds.import_torch().compiler.disable
        before = optimizer.register_step_pre_hook(uncompiled(lambda *_: self.overlap.before_step()))
        after = optimizer.register_step_post_hook(uncompiled(functools.partial(self._after_step, marker)))
        self._undo += [before.remove, after.remove, marker.close]

    def _after_step(self, marker: gradients.Marker, optimizer: Any, *_: Any) -> None:
        marker.after_step(optimizer)
        for modes in self._modes.values():
            modes.note_step()
        for unoptimized in self._unoptimized.values():
            unoptimized.note_step()


def _parameters(targets: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: names.parameters_in({name: target}) for name, target in targets.items()}


def _parts(name: str, targets: Mapping[str, Any]) -> dict[str, Any]:
    """The modules and optimizers that an entry holds as attributes, unless they are entries themselves."""
    entries = {id(each) for each in targets.values()}
    return {
        f"{name}.{key}": part
        for key, part in left_out.parts(targets[name]).items()
        if id(part) not in entries
    }


def _with_parts(targets: Mapping[str, Any]) -> dict[str, Any]:
    return {key: part for name in targets for key, part in _parts(name, targets).items()} | dict(targets)


def _members(name: str, targets: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizers and schedulers that an object of the script's own keeps as attributes."""
    found = {f"{name}.{key}": each for key, each in left_out.attributes(targets[name]).items()}
    # An object that is reached in two ways counts once.
    known = {id(each) for each in targets.values()}
    members = {id(each): (key, each) for key, each in found.items() if settings.has_settings(each)}
    return dict(member for identity, member in members.items() if identity not in known)


def _shown(number: Any) -> str:
    """A setting that was stored as float32 would show its rounding."""
    return repr(float(f"{number:.7g}") if isinstance(number, float) else number)


def _groups_of(member: Any) -> Any:
    optimizer = member if kinds.is_optimizer(member) else wrappers.inner_scheduler(member).optimizer
    return optimizer.param_groups


def _may_copy_hparams(target: Any) -> bool:
    """An object with `check_state_dict` decides for itself which of its settings may change."""
    has_own_rules = settings.has_settings(target) or hasattr(target, "check_state_dict")
    is_loader = kinds.is_instance(
        target, "torch.utils.data", "DataLoader"
    )  # Its state_dict() starts workers.
    return not (has_own_rules or is_loader or kinds.is_module(target))
