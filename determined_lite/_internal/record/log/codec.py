"""The envelope of every document in the record: strict JSON with a format version and a checksum."""

import contextlib
import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.log import checks
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.values import FLOAT_TAG, is_float_tag, refuse_float_tag

# A document carries the oldest format that describes it. Earlier releases then read every run that uses
# nothing new, and say "upgrade" for the others.
FIRST_FORMAT = 1
NEWEST_FORMAT = 2

_ENVELOPE = re.compile(rb'\{"format":(\d{1,9}),"xxh3":"([0-9a-f]{16})","body":')
_VERSION = re.compile(rb'\{\s*"format"\s*:\s*(\d{1,9})')
_TAG = FLOAT_TAG.encode()
_strict_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def to_json(value: Any) -> bytes:
    """Encode a value. Raise `ValueError` if decoding would return a different value."""
    with contextlib.suppress(ValueError):  # It holds NaN or an infinity.
        if _TAG not in (data := _strict_json(value).encode()):
            return data
    return _strict_json(_tag_floats(value)).encode()


def wrap(body: bytes, version: int = FIRST_FORMAT) -> bytes:
    return b'{"format":%d,"xxh3":"%s","body":%s}\n' % (version, xxhash.xxh3_64_hexdigest(body).encode(), body)


def encode(document: Mapping[str, Any], version: int = FIRST_FORMAT) -> bytes:
    return wrap(to_json(document), version)


def unwrap(data: bytes) -> memoryview:
    """The verified body."""
    if (head := _ENVELOPE.match(data)) and data.endswith((b"}", b"}\n")):
        body = memoryview(data)[head.end() : data.rindex(b"}")]
        if xxhash.xxh3_64_hexdigest(body) == head[2].decode():
            return body
    raise ValueError("its checksum does not match")


def may_have_tags(data: bytes) -> bool:
    """Whether a plain JSON parser could leave NaN or an infinity as a dict."""
    return b"$" in data and _TAG in data  # The search for one byte is many times faster.


def decode(data: bytes) -> dict[str, Any]:
    document = json.loads(bytes(unwrap(data)), object_hook=_untag_float if may_have_tags(data) else None)
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def fetch(store: ObjectStore, key: str) -> bytes | None:
    """The bytes of the document at `key`, or None if there is none."""
    try:
        data = store.get(key)
    except errors.ObjectNotFound:
        return None
    version = _VERSION.match(data)
    if version and int(version[1]) > NEWEST_FORMAT:
        raise errors.NewerFormat(
            f"{store.url}/{key} has format {int(version[1])}, and this release reads up to {NEWEST_FORMAT}. "
            "Upgrade determined_lite."
        )
    return data


def read(store: ObjectStore, key: str, shape: checks.Shape | None = None) -> dict[str, Any] | None:
    """The document at `key`, or None if there is none."""
    if (data := fetch(store, key)) is None:
        return None
    with interpreting(store, key):
        document = decode(data)
        checks.check(document, shape or {})
        return document


@contextlib.contextmanager
def interpreting(store: ObjectStore, key: str) -> Iterator[None]:
    """Report a document of the wrong shape as damage."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(store, key, str(cause)) from error


def damaged(store: ObjectStore, key: str, cause: str) -> errors.RecordCorrupt:
    return errors.RecordCorrupt(
        f"{store.url}/{key} is damaged: {cause}. Nothing was changed. `{repair_command(store, key)}` shows "
        "what can be rebuilt."
    )


def repair_command(store: ObjectStore, key: str) -> str:
    """The command that repairs the run or the experiment to which `key` belongs."""
    owner = ["RUN"]
    for folder, option in ((layout.RUNS, []), (layout.EXPERIMENTS, ["--experiment"])):
        if key.startswith(f"{folder}/"):
            name = key.removeprefix(f"{folder}/").partition("/")[0]
            owner = [*option, name] if option or not name.startswith("-") else ["--", name]
    storage = ["--storage", store.url]
    return shlex.join(["det-lite", "repair", *(storage + owner if "--" in owner else owner + storage)])


def _tag_floats(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {FLOAT_TAG: repr(value)}
    if isinstance(value, dict):
        refuse_float_tag(value, "A value")
        return {key: _tag_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tag_floats(item) for item in value]
    return value


def _untag_float(value: dict[str, Any]) -> Any:
    return float(value[FLOAT_TAG]) if is_float_tag(value) else value
