"""Goes through a sampler again and again, in a way that a later process can repeat.

A sampler's position cannot be read, so a resume draws from a new sampler until it has caught up. To get the
same items, it needs the random numbers that the first one got. Those came from generators that training uses
too, so a journal keeps a generator's state whenever the sampler uses it after somebody else has.
"""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from determined_lite._internal.state.loading.randomness import Generators
from determined_lite.pytorch._generators import Sources, States, Watch, nested_samplers

# Beyond this, the sampler's random numbers follow from the count of its draws, and need no entries.
MOST_ENTRIES = 1000

_END = object()
_SETTINGS = (bool, int, float, str)
# These draw only as a pass begins, and keep nothing from one pass to the next.
_STOCK = (
    torch.utils.data.SequentialSampler,
    torch.utils.data.RandomSampler,
    torch.utils.data.SubsetRandomSampler,
    torch.utils.data.WeightedRandomSampler,
)


class Order:
    def __init__(self, source: Iterable[Any], *, has_indices: bool) -> None:
        """`source` is a batch sampler, or else anything that gives batches."""
        self._source, self._has_indices = source, has_indices
        self._is_stock = _is_stock(source)
        self._generators = Sources(with_global=True)
        self._generators.add_samplers("sampler", source)
        self._watches = {name: Watch(each) for name, each in self._generators.found.items()}
        # A callback may change a sampler's attributes, as `set_epoch()` does.
        self._samplers = [] if self._is_stock else [*nested_samplers(source)]
        self._settings = self._read_settings()
        self._pass: Iterator[Any] = iter(())
        self._forget()

    def _forget(self) -> None:
        self._draws = 0
        self._digest = 0  # of the indices so far, to see whether a resume got the same ones
        self._journal: dict[int, States] = {}  # by the number of draws before each entry
        self._changed_settings: dict[int, list[dict[str, Any]]] = {}
        self._left: States = {}  # each generator as the sampler last left it
        self._seeded_from: int | None = None

    def __next__(self) -> Any:
        if not self._is_stock:
            self._note_settings()
            item = self._draw_seeded() if self._seeded_from is not None else self._draw_watched()
            self._settings = self._read_settings()
        elif (item := next(self._pass, _END)) is _END:
            self._forget()
            item = self._draw_watched()
        self._count(item)
        return item

    def state(self) -> dict[str, Any]:
        self._note_settings()
        return {
            "draws": self._draws,
            "digest": self._digest,
            "journal": self._journal,
            "settings": self._changed_settings,
            "left": self._left,
            "seeded_from": self._seeded_from,
        }

    def catch_up(self, saved: dict[str, Any]) -> bool:
        """Repeat the saved draws, and return whether they gave the same. This changes the generators."""
        self._journal, self._changed_settings = saved["journal"], saved["settings"]
        self._left, self._seeded_from = saved["left"], saved["seeded_from"]
        while True:
            for sampler, settings in zip(
                self._samplers, self._changed_settings.get(self._draws, ()), strict=False
            ):
                vars(sampler).update(settings)
            if self._draws == saved["draws"]:
                break
            if self._draws in self._journal:
                self._generators.write(self._journal[self._draws])
            is_seeded = self._seeded_from is not None and self._draws >= self._seeded_from
            self._count(self._draw_seeded() if is_seeded else self._draw())
        self._settings = self._read_settings()
        return bool(self._digest == saved["digest"])

    def _draw(self) -> Any:
        for _ in range(2):
            if (item := next(self._pass, _END)) is not _END:
                return item
            self._pass = iter(self._source)
        if (item := next(self._pass, _END)) is _END:
            raise ValueError("The training loader has no batches.")
        return item

    def _draw_watched(self) -> Any:
        before = [watch.read() for watch in self._watches.values()]
        item, entry = self._draw(), {}
        for (name, watch), state in zip(self._watches.items(), before, strict=True):
            if (after := watch.read()) is not state and after != state:
                if state != self._left.get(name):
                    entry[name] = state
                self._left[name] = after
        if entry:
            self._journal[self._draws] = entry
            if len(self._journal) >= MOST_ENTRIES:
                self._seeded_from = self._draws + 1
        return item

    def _draw_seeded(self) -> Any:
        generators = Generators([vars(sampler) for sampler in self._samplers])
        with generators.kept():
            generators.seed("sampler", self._digest, self._draws)
            return self._draw()

    def _count(self, item: Any) -> None:
        self._draws += 1
        if self._has_indices and isinstance(first := next(iter(item), None), (int, numbers.Integral)):
            self._digest = (self._digest * 1_000_003 + int(first)) % (2**61 - 1)

    def _read_settings(self) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in vars(sampler).items() if type(value) in _SETTINGS}
            for sampler in self._samplers
        ]

    def _note_settings(self) -> None:
        if (now := self._read_settings()) != self._settings:
            self._changed_settings[self._draws] = [
                dict(new.items() - old.items()) for new, old in zip(now, self._settings, strict=True)
            ]


def _is_stock(source: Any) -> bool:
    if type(source) is not torch.utils.data.BatchSampler or type(source.sampler) not in _STOCK:
        return False
    # With replacement, torch draws from a sampler's own generator throughout the pass.
    return not (getattr(source.sampler, "replacement", False) and getattr(source.sampler, "generator", None))
