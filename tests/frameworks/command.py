"""Calling `det-lite` in this process, for tests that try many command lines."""

import contextlib
import io
import logging
import sys
from typing import NamedTuple

import pytest

from determined_lite import cli


class Reply(NamedTuple):
    out: str
    err: str


def det_lite(*words, expect=0):
    out, err, logger = io.StringIO(), io.StringIO(), logging.getLogger("determined_lite")
    level = logger.level
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        patch.setattr(sys, "argv", ["det-lite", *map(str, words)])
        patch.setattr(logger, "handlers", [])
        patch.setattr(logger, "propagate", logger.propagate)
        with pytest.raises(SystemExit) as leaving:
            cli.main()
    logger.setLevel(level)
    assert (leaving.value.code or 0) == expect, out.getvalue() + err.getvalue()
    return Reply(out.getvalue(), err.getvalue())
