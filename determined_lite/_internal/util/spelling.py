"""Suggestions for a name that was misspelt."""

from collections.abc import Callable, Iterable

_SHOWN = 3
_EXAMINED = 10


def did_you_mean(typed: str, known: Iterable[str], exists: Callable[[str], bool] = bool) -> str:
    """A question with the nearest names, or "" if none is near. `exists` is asked only about near ones."""
    import difflib

    by_lowercase = {name.lower(): name for name in known}
    close = difflib.get_close_matches(typed.lower(), by_lowercase, n=_EXAMINED)
    nearest = [name for name in map(by_lowercase.__getitem__, close) if name != typed and exists(name)]
    return f"Did you mean {' or '.join(map(repr, nearest[:_SHOWN]))}?" if nearest else ""
