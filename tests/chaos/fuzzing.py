"""Seeded damage to bytes and to JSON documents."""

import copy
import json
import os
import random

from determined_lite._internal.record.log import codec

# `FUZZ_SCALE=20 FUZZ_SEED=7 pytest tests/chaos -k fuzz` looks further.
SCALE = float(os.environ.get("FUZZ_SCALE", "1"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))

REMOVED = object()
_WRONG = [REMOVED, None, True, 0, -1, 10**6, 2**70, 1.5, 1e300, float("nan"), "", "x", "../../outside"]
_WRONG += ["/", "a\0b", "\ud800", [], [None], ["x"], [[]], {}, {"x": None}]


def generator(name):
    return random.Random(f"{name} {SEED}")


def cases(usual):
    return range(int(usual * SCALE))


def garbled(content, draw):
    """Return `content` with a flipped bit, or cut short, grown, zeroed or emptied."""
    at = draw.randrange(len(content))
    flipped = content[:at] + bytes([content[at] ^ 1 << draw.randrange(8)]) + content[at + 1 :]
    zeroed = content[:at] + bytes(len(content) - at)
    return draw.choice([flipped] * 6 + [content[:at], content + content[at:], zeroed, b""])


def reshaped(document, draw, wrong=()):
    """Return a copy with one value replaced, removed or added, and a description of the change."""
    changed = parent = copy.deepcopy(document)
    path = []
    while True:
        key = draw.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        path.append(key)
        if not (isinstance(parent[key], dict | list) and parent[key] and draw.random() < 0.85):
            break
        parent = parent[key]
    value = draw.choice(wrong if wrong and draw.random() < 0.2 else _WRONG)
    if value is REMOVED:
        del parent[key]
    elif isinstance(parent, dict) and draw.random() < 0.03:
        parent["surplus"] = value
        path[-1] = "surplus"
    else:
        parent[key] = value
    return changed, f"{path} {'is removed' if value is REMOVED else f'= {value!r}'}"


def body_of(path):
    return json.loads(path.read_bytes())["body"]


def write_document(path, body):
    """Write a document of the record with a valid checksum."""
    path.write_bytes(codec.encode(body))


def contents(folder):
    return {
        os.path.relpath(path, folder): _read(path)
        for parent, _, names in os.walk(folder)
        for path in (os.path.join(parent, name) for name in names)
    }


def _read(path):
    with open(path, "rb") as file:
        return file.read()
