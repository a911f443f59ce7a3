"""What counts as a secret: a value under a telling name, a credential in a URL, or a service's token."""

import functools
import re

MASK = "********"

_SERVICES = (
    "anthropic|aws|azure|beaker|cohere|comet|databricks|gemini|gh|github|gitlab|groq|hf|hub|hugging.?face"
    "|kaggle|mistral|mlflow|neptune|ngc|openai|slack|wandb"
)
# Any string under these names is secret.
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|connection.?string|webhook|authorization$"
    r"|(api|access|account|private).?key|(db|database).?(pass|pwd)$"
    rf"|({_SERVICES}|auth|access|api|bearer|refresh|sas|session).?token$"
    rf"|(^|[^a-z])({_SERVICES}).?key$|(wandb|comet|openai).?key$",
    re.IGNORECASE,
)
# Machine learning uses these names for other things too (eos_token, sort_key), so the value decides.
_DOUBTFUL_NAME = re.compile(r"(?i:token|key|(?<![a-z])(?:pass|pwd|pat|auth))$|Pass$")
_BARE_TOKEN = re.compile(r"(^[-+]*|\.)token$", re.IGNORECASE)
_KEY_OF_DATA = re.compile(
    r"(cache|data|dataset|group|hash|index|job|lookup|metric|object|partition|primary|public|rng|run|s3|sort)"
    r".?key$",
    re.IGNORECASE,
)
_MARKER = re.compile(r"[\s<>\[\]{}|]|:$")
_WORDS = re.compile(r"(?:[A-Z]?[a-z]+\d{0,3}|[A-Z]+\d{0,3}|\d{1,3})", re.ASCII)
_PATH = re.compile(r"(/|~/|\.\.?/)[\w./@ -]*|[\w./-]+\.[a-z]{2,8}")

_URL_USER = re.compile(r"(?<=://)[^/@\s]+(?:@[^/@\s?#,'\"]+)*(?=@)")
_URL_PARAMETER = re.compile(r"([?&]([\w-]*(?:sig|signature|token|credential|key))=)([^&\s]+)", re.IGNORECASE)
_WEBHOOK_PATH = re.compile(r"(?<=://hooks\.slack\.com/)[^\s'\"]+")
# In these URLs, a name before the @ is a container or a login.
_PUBLIC_USER = ("abfs://", "abfss://", "wasb://", "wasbs://", "oci://", "ssh://", "sftp://")
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9_-])(?:(?:hf|gh[opsu]|github_pat)_[A-Za-z0-9]{20}[A-Za-z0-9_]*|dapi[0-9a-f]{32}"
    r"|sk-(?=[\w-]{0,100}?[A-Za-z0-9]{16})[\w-]{20,}|(?:glpat|xox[abprs])-[\w-]{16,}|AIza[\w-]{35}"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)"
    r"|(?<=Bearer )[\w.~+/=-]{16,}",
    re.ASCII,
)
_TOKEN_PREFIXES = ("hf_", "sk-", "ghp_", "glpat-", "xoxb-")

_LONG = 16
SHORTEST_SECRET = 8  # Hiding every "1" or "true" would only garble other text.


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def is_secret(name: str, value: str) -> bool:
    """Whether the whole value of a setting is secret."""
    if is_secret_name(name):
        return True
    if not _DOUBTFUL_NAME.search(name) or _MARKER.search(value):
        return False
    if _BARE_TOKEN.search(name):
        return True
    if len(value) < SHORTEST_SECRET or is_path(value) or "://" in value or _KEY_OF_DATA.search(name):
        return False
    if len(value) >= _LONG and (value.startswith(_TOKEN_PREFIXES) or not name.lower().endswith("key")):
        return True
    return not all(_WORDS.fullmatch(word) for word in re.split(r"[-_./]+", value) if word)


def is_path(value: str) -> bool:
    return _PATH.fullmatch(value) is not None


def mask_credentials(text: str) -> str:
    """Hide what is secret by its look alone, wherever it stands."""
    if "://" in text:
        text = _URL_USER.sub(_masked_user, _WEBHOOK_PATH.sub(MASK, text))
    if "=" in text:
        text = _URL_PARAMETER.sub(_masked_parameter, text)
    return _TOKEN.sub(MASK, text) if len(text) >= _LONG else text


def _masked_user(user: re.Match[str]) -> str:
    is_public = ":" not in user[0] and user.string.endswith(_PUBLIC_USER, 0, user.start())
    return user[0] if is_public else MASK


def _masked_parameter(parameter: re.Match[str]) -> str:
    return parameter[0] if _KEY_OF_DATA.search(parameter[2]) else parameter[1] + MASK


def mask_all_url_parts(text: str) -> str:
    """Hide every part of a URL that can be a credential. Stored hashes depend on this exact result."""
    return _URL_PARAMETER.sub(rf"\1{MASK}", _URL_USER.sub(MASK, _WEBHOOK_PATH.sub(MASK, text)))
