"""Keeping the secrets that a command was given out of its script and stored output."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from determined_lite._internal.util.secrets import MASK, mask, mask_arguments

_SHORTEST_SECRET = 8  # Hiding every "1" or "true" would only garble the output.


def secrets_given(command: Sequence[str], environment: Mapping[str, str], storage: str | None) -> list[str]:
    """The secrets, longest first, since one can contain another."""
    pairs = list(zip(command, mask_arguments(command), strict=True))
    pairs += [(value, mask(value, name)) for name, value in environment.items()]
    for location in (storage, environment.get("DET_LITE_STORAGE")):
        with contextlib.suppress(ValueError):
            config = json.loads(location or "")
            pairs.append((json.dumps(config), json.dumps(mask(config))))
    found = {part.strip("'\"") for pair in pairs for part in _masked_parts(*pair)}
    return sorted((secret for secret in found if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)


class StreamMasker:
    """Hides secrets in a stream, however it is cut into pieces."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = [secret.encode(errors="surrogateescape") for secret in secrets]
        self._undecided = b""

    def feed(self, data: bytes) -> bytes:
        """Return the masked data. A possible start of a secret is held back. Pass b"" at the end."""
        text = self._undecided + data
        cut = self._safe_length(text) if data else len(text)
        text, self._undecided = text[:cut], text[cut:]
        for secret in self._secrets:
            text = text.replace(secret, MASK.encode())
        return text

    def _safe_length(self, text: bytes) -> int:
        cut = len(text)
        while (earlier := min((_start_across(text, cut, it) for it in self._secrets), default=cut)) < cut:
            cut = earlier
        return cut


def _start_across(text: bytes, cut: int, secret: bytes) -> int:
    """Where `secret` begins, if it lies across `cut` or may yet do so. Otherwise `cut`."""
    start = max(cut - len(secret), -1)
    while (start := text.find(secret[:1], start + 1, cut)) >= 0:
        if secret.startswith(text[start : start + len(secret)]):
            return start
    return cut


def spells_out_secret(line: str) -> bool:
    """Whether a shell line holds a secret itself, as `export HF_TOKEN=$(cat file)` does not."""
    parts = _masked_parts(line, *mask_arguments([line]))
    return any(not part.lstrip('"').startswith(("$", "`")) for part in parts)


def _masked_parts(text: str, masked: str) -> Iterable[str]:
    if text == masked:
        return ()
    found = re.fullmatch("(.*?)".join(map(re.escape, masked.split(MASK))), text, re.DOTALL)
    return found.groups() if found else (text,)
