"""The events that we encode ourselves are the bytes that protobuf would write."""

import math
import time

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from determined_lite._internal.tensorboard import events

STEPS = [0, 1, 127, 128, 2**40, 2**63 - 2, -1]
VALUES = {
    "loss": 0.1,
    "größe": 0.0,
    "x" * 300: -7,
    "nan": math.nan,
    "flag": True,
    "huge": 1e300,
    "tiny": 1e-60,
}


def framed(**fields):
    return events._frame(Event(wall_time=12.5, **fields).SerializeToString())


@pytest.mark.parametrize("step", STEPS)
def test_events_are_encoded_as_protobuf_does(step, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 12.5)
    values = [{"tag": tag, "simple_value": number} for tag, number in VALUES.items()]
    record = events.scalars(12.5, step, VALUES.items())
    assert record == framed(step=step, summary={"value": values})
    assert events.restart_marker(step) == 2 * framed(step=step, session_log={"status": "START"})
    first, second = (framed(file_version=f"brain.Event:{version}") for version in (1, 2))
    assert events.replacing(record, step) == first + framed(step=step + 1, summary={}) + record + second


def test_what_protobuf_refuses_is_approximated_or_refused():
    [value] = events.parse(events.scalars(12.5, 1, [("\udc80", -(10**400))])).summary.value
    assert (value.tag, value.simple_value) == ("\\udc80", -math.inf)
    with pytest.raises(ValueError, match="64 bits"):
        events.scalars(12.5, 2**63, [("loss", 1)])
