"""The random generators that a trial and its loaders draw from, with states that can be compared."""

import ctypes
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from determined_lite._internal.state import generators
from determined_lite._internal.state.loading.randomness import Generators

States = dict[str, Any]

_MT19937 = ctypes.c_char * (625 * 4)  # its words, and its position among them


class Sources:
    """Generators, by names that are the same in every process."""

    def __init__(self, *, with_global: bool = False) -> None:
        self.found: dict[str, Any] = {}
        if with_global:
            self.found = {
                "python": random.random.__self__,  # type: ignore[attr-defined]
                "numpy": numpy.random.rand.__self__,  # type: ignore[attr-defined]
                "torch": torch.default_generator,
            }

    def add(self, name: str, owner: object) -> None:
        self.found |= {f"{name}:{path}": each for path, each in Generators(owner).owned.items()}

    def add_samplers(self, name: str, batch_sampler: object) -> None:
        for depth, sampler in enumerate(nested_samplers(batch_sampler)):
            self.add(f"{name}.{depth}", vars(sampler))

    def add_loader(self, name: str, loader: object) -> None:
        for part in ("dataset", "collate_fn", "generator"):
            self.add(f"{name}.{part}", getattr(loader, part, None))
        self.add_samplers(f"{name}.sampler", getattr(loader, "batch_sampler", None))

    def read(self) -> States:
        return {name: state_of(each) for name, each in self.found.items()}

    def write(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self.found.keys():
            set_state(self.found[name], states[name])


class Watch:
    """Reads one generator before and after each batch. If it is unchanged, so is the object returned.

    Copying a Mersenne Twister's memory takes a fiftieth of the time that asking for its state does. That
    misses only the use of a normal deviate that the generator had kept from an earlier call.
    """

    def __init__(self, generator: Any) -> None:
        self._generator, self._bits = generator, getattr(generator, "_bit_generator", None)
        self._memory: Any = None
        if type(generator) is random.Random:
            self._memory = _MT19937.from_address(id(generator) + object.__basicsize__)
        elif type(self._bits) is numpy.random.MT19937:
            self._memory = _MT19937.from_address(self._bits.ctypes.state_address)
        self._seen, self._state = b"", None

    def read(self) -> Any:
        if self._memory is None:
            return state_of(self._generator)
        if (now := self._memory.raw) != self._seen:
            self._seen, self._state = now, state_of(self._generator)
        return self._state


def nested_samplers(sampler: object) -> Iterator[Any]:
    """A sampler, and those that it wraps."""
    waiting, seen = [sampler], set()
    while waiting:
        if id(each := waiting.pop()) not in seen and hasattr(each, "__dict__"):
            seen.add(id(each))
            yield each
            waiting += [it for it in vars(each).values() if isinstance(it, torch.utils.data.Sampler)]


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return generators.plain(generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generators.plain(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
