"""JSON that a browser reads without loss, and that is not sent again while it stays the same."""

import json
import math
from typing import Any

import xxhash
from starlette.requests import Request
from starlette.responses import Response

_LARGEST_EXACT = 2**53


class Prepared:
    """A part of a reply that is converted once, and sent many times."""

    def __init__(self, content: Any) -> None:
        self.content = _plain(content)


def reply(request: Request, content: Any) -> Response:
    body = json.dumps(_plain(content), separators=(",", ":")).encode()
    headers = {"etag": f'"{xxhash.xxh3_128_hexdigest(body)}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(None, 304, headers)
    return Response(body, 200, headers, "application/json")


def _plain(value: Any) -> Any:
    """A named tuple becomes an object. A number that JavaScript would refuse or round becomes text."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, int):
        return value if abs(value) <= _LARGEST_EXACT else str(value)
    if isinstance(value, Prepared):
        return value.content
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value
