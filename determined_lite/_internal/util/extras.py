"""Telling users which optional dependency a feature needs."""

from determined_lite import errors


def missing_extra(feature: str, extra: str) -> errors.MissingExtra:
    return errors.MissingExtra(f"{feature} needs the '{extra}' extra: install determined-lite[{extra}].")
