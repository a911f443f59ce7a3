"""Determined's module paths, as aliases of ours."""

from typing import TYPE_CHECKING

from determined_lite import _lazy

if not TYPE_CHECKING:
    __getattr__, __dir__ = _lazy.exports(__name__, {}, submodules=["api", "storage"])
