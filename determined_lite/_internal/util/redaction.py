"""Keeping the secrets that a command was given out of its script and stored output."""

from collections.abc import Iterable, Mapping, Sequence

from determined_lite._internal.util.secrets import MASK, given, hidden, mask_arguments, spellings


def secrets_given(command: Sequence[str], environment: Mapping[str, str], storage: str | None) -> list[str]:
    """The secrets, longest first, since one can contain another."""
    return spellings(given(command, environment, storage))


class StreamMasker:
    """Hides secrets in a stream, however it is cut into pieces."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._undecided = b""
        self.use(secrets)

    def use(self, secrets: Iterable[str]) -> None:
        """Hide these from now on. Give the longest first."""
        self._secrets = [secret.encode(errors="surrogateescape") for secret in secrets]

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
    parts = hidden(line, *mask_arguments([line]))
    return any(not part.lstrip('"').startswith(("$", "`")) for part in parts)
