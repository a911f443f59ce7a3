"""Encodes a log's snapshots, reusing the parts that have not changed since the last one."""

from typing import Any

from determined_lite._internal.record.log import codec

_PAGE = 128


class SnapshotEncoder:
    """Long lists are encoded a page at a time, and a page is used again while it holds the same items.

    So a state must replace the items of its lists, never change them in place.
    """

    def __init__(self) -> None:
        self._pages: dict[tuple[str, int], tuple[list[Any], bytes]] = {}

    def encode(self, length: int, state: dict[str, Any], version: int = codec.FIRST_FORMAT) -> bytes:
        """`version` is the newest entry format, so that older releases skip the snapshot."""
        earlier, self._pages = self._pages, {}
        pieces = [b'{"length":%d,"state":{' % length]
        for number, (name, value) in enumerate(state.items()):
            pieces += [b"," * bool(number), codec.to_json(name), b":"]
            if not isinstance(value, list) or len(value) < _PAGE:
                pieces.append(codec.to_json(value))
                continue
            for start in range(0, len(value), _PAGE):
                items, page = value[start : start + _PAGE], earlier.get((name, start))
                if page is None or page[0] != items:
                    page = items, codec.to_json(items)[1:-1]
                self._pages[name, start] = page
                pieces += [b"," if start else b"[", page[1]]
            pieces.append(b"]")
        pieces.append(b"}}" if version == codec.FIRST_FORMAT else b'},"format":%d}' % version)
        return codec.wrap(b"".join(pieces), version)
