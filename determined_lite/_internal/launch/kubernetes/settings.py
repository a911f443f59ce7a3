"""The options of a Kubernetes launch, and the parts of a manifest that they stand for."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from determined_lite._internal.launch.container_command import reveals_secret
from determined_lite._internal.util import secrets

Manifest = dict[str, Any]

DEFAULT_RETRIES = 2

_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_OBJECT_NAME = r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?"
_LABEL_KEY, _LABEL_VALUE = r"[\w./-]+", r"[\w.-]*"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is an option of `det-lite launch kubernetes`. Resources are for each pod."""

    image: str
    namespace: str | None = None
    nodes: int = 1
    gpus: str | None = None
    cpus: float | None = None
    memory: str | None = None
    shared_memory: str | None = None
    workdir: str | None = None
    service_account: str | None = None
    queue: str | None = None
    retries: int = DEFAULT_RETRIES
    node_selector: Sequence[str] = ()
    toleration: Sequence[str] = ()
    mount: Sequence[str] = ()
    env: Sequence[str] = ()
    secret: Sequence[str] = ()
    patch: str | None = None

    def __post_init__(self) -> None:
        _match("--image", self.image, r"\S+", "an image's name, like registry.example/lab/train:3")
        if self.workdir is not None:
            _match("--workdir", self.workdir, "/.*", "an absolute path in the container")
        for option in ("namespace", "service_account", "queue"):
            if (name := getattr(self, option)) is not None:
                _match(f"--{option.replace('_', '-')}", name, _OBJECT_NAME, "a name in lower case")
        if both := sorted(self.variables().keys() & {it["name"] for it in self.secret_variables()}):
            raise ValueError(f"{both[0]} is given both a value and a secret. Keep one.")

    def gpu_request(self) -> tuple[str, int]:
        """The name of the resource, and how many."""
        example = "a number for each pod, like 8 or amd.com/gpu:8"
        resource, count = _match("--gpus", self.gpus or "0", r"(?:([\w.-]+/[\w.-]+):)?(\d+)", example)
        return resource or "nvidia.com/gpu", int(count)

    def resources(self) -> Manifest:
        """CPUs get no limit, because that would slow a loader's workers while the node is idle."""
        resource, count = self.gpu_request()
        limits = {resource: str(count)} if count else {}
        if self.memory is not None:
            limits["memory"] = _quantity("--memory", self.memory)
        return {"requests": {**limits, **({"cpu": f"{self.cpus:g}"} if self.cpus else {})}, "limits": limits}

    def shared_memory_volume(self) -> Manifest:
        """Without a size, it may take all of the pod's memory. A container's own /dev/shm has 64 MiB."""
        size = self.shared_memory and _quantity("--shared-memory", self.shared_memory)
        return {"emptyDir": {"medium": "Memory", "sizeLimit": size}}

    def node_labels(self) -> dict[str, str]:
        pattern = f"({_LABEL_KEY})=({_LABEL_VALUE})"
        pairs = (_match("--node-selector", text, pattern, "KEY=VALUE") for text in self.node_selector)
        return {pair[0]: pair[1] for pair in pairs}

    def tolerations(self) -> list[Manifest]:
        pattern = f"({_LABEL_KEY})(?:=({_LABEL_VALUE}))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?"
        example = "KEY[=VALUE][:EFFECT], like spot=true:NoSchedule"
        return [
            {"key": key, "operator": "Equal" if value else "Exists", "value": value, "effect": effect}
            for key, value, effect in (_match("--toleration", it, pattern, example) for it in self.toleration)
        ]

    def mounts(self) -> list[tuple[Manifest, Manifest]]:
        """Each mount's source of a volume, and its place in the container."""
        return [_mount(text) for text in dict.fromkeys(self.mount)]

    def variables(self) -> dict[str, str]:
        variables = {}
        for name, equals, value in (text.partition("=") for text in self.env):
            if not re.fullmatch(_VARIABLE, name):
                raise ValueError("--env takes NAME=VALUE, with letters, digits and _ in the name.")
            if not equals and name not in os.environ:
                raise ValueError(f"--env {name} passes your own value, but {name} is not set.")
            variables[name] = value if equals else os.environ[name]
            check_variable(name, variables[name])
        return variables

    def secret_variables(self) -> list[Manifest]:
        references = []
        for text in self.secret:
            if found := re.fullmatch(rf"({_VARIABLE})=({_OBJECT_NAME})/([\w.-]+)", text, re.ASCII):
                source = {"secretKeyRef": {"name": found[2], "key": found[3]}}
                references.append({"name": found[1], "valueFrom": source})
            elif not re.fullmatch(_OBJECT_NAME, text):  # The error omits it, in case it is the secret itself.
                raise ValueError(
                    "--secret takes NAME=SECRET/KEY, like HF_TOKEN=hub/token, or the name of a Secret whose "
                    "keys are variables. Store the value itself with `kubectl create secret generic`."
                )
        return references

    def whole_secrets(self) -> list[Manifest]:
        return [{"secretRef": {"name": text}} for text in self.secret if "=" not in text]


def check_variable(name: str, value: str) -> None:
    if reveals_secret(value, secrets.mask(value, name)):
        raise ValueError(
            f"{name} looks like a secret, and all who see the Job could read it. Store it with "
            f"`kubectl create secret generic`, and pass --secret {name}=SECRET/KEY."
        )


def _match(option: str, text: str, pattern: str, wanted: str) -> tuple[str, ...]:
    if (found := re.fullmatch(pattern, text, re.ASCII)) is None:
        raise ValueError(f"{option} must be {wanted}, not {text!r}.")
    return found.groups("")


def _quantity(option: str, size: str) -> str:
    """As on Slurm, 64G and 64g are 64 GiB. Kubernetes would read 512m as half a byte."""
    number, unit = _match(option, size, r"(?i)(\d+(?:\.\d+)?) ?([kmgt])i?b?", "a size like 64G")
    return f"{number}{unit.upper()}i"


def _mount(text: str) -> tuple[Manifest, Manifest]:
    claim, folder, host_path, target = _match(
        "--mount",
        text,
        rf"(?:pvc://({_OBJECT_NAME})(/[^:]*)?:|(/[^:]*):)?(/[^:]*)",
        "pvc://CLAIM[/FOLDER]:/PATH, /HOST_PATH:/PATH or /PATH",
    )
    place = {"mountPath": posixpath.normpath(target), "subPath": folder.strip("/")}
    if claim:
        return {"persistentVolumeClaim": {"claimName": claim}}, place
    # With this type, a node that lacks the folder does not make an empty one.
    return {"hostPath": {"path": host_path or target, "type": "Directory"}}, place
