"""Seeding the generators that loading draws from, and keeping loading out of the training loop's draws."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from determined_lite._internal.state.loading.attributes import reachable
from determined_lite._internal.state.loading.seeds import derive_seed, seed_words

_KINDS = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)


class Generators:
    """The global generators, and those that `owners` hold, as augmentation libraries do."""

    def __init__(self, *owners: object) -> None:
        self.owned = {
            each.path: each.value
            for each in reachable(*owners)
            if issubclass(type(each.value), _KINDS) and not isinstance(each.value, random.SystemRandom)
        }

    def seed(self, *parts: object) -> None:
        seed = derive_seed(*parts)
        # Python and NumPy share an algorithm, and would draw the same numbers from the same seed.
        random.seed(seed + 1)
        numpy.random.seed(seed_words(seed))
        torch.default_generator.manual_seed(seed >> 64)  # torch.manual_seed would reseed the GPUs too
        for path, generator in self.owned.items():
            seed_generator(generator, derive_seed(seed, path))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        restores = [_restorer(each) for each in (random, numpy.random, torch.default_generator)]
        restores += map(_restorer, self.owned.values())
        try:
            yield
        finally:
            for restore in restores:
                restore()


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, numpy.random.RandomState):
        generator.seed(seed_words(seed))
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed >> 64)
    else:
        generator.seed(seed)


def _restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, numpy.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, torch.Generator):
        return functools.partial(generator.set_state, generator.get_state())
    if hasattr(generator, "getstate"):
        return functools.partial(generator.setstate, generator.getstate())
    state = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()  # NumPy loads a list several times as fast.
    return functools.partial(generator.set_state, state)
