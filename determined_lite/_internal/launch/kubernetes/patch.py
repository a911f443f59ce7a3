"""Reading the file of `--patch`, and merging it into the Job as `kubectl patch` does."""

import json
import os
import re
import tempfile
from typing import Any

from ruamel.yaml.nodes import ScalarNode

from determined_lite import errors
from determined_lite._internal.launch.kubernetes.kubectl import Kubectl, KubectlError
from determined_lite._internal.launch.kubernetes.settings import Manifest
from determined_lite._internal.search.errors import suggestion
from determined_lite._internal.search.yaml_file import Document, Path

_SHAPE = "A patch is a part of a Job, so a pod's settings go under spec.template.spec."
_KEYS = ("apiVersion", "kind", "metadata", "spec")
# Kubernetes takes only text in these, even where it looks like a number.
_MAPS_OF_TEXT = {"annotations", "labels", "nodeSelector", "matchLabels", "args", "command", "values"}


class _PatchFile(Document):
    def _parse(self, text: str, path: Path) -> Any:
        if not isinstance(data := super()._parse(text, path), dict):
            raise ValueError(f"{self.place_of(())} holds no `key: value` lines. {_SHAPE}")
        return data

    def _scalar(self, node: ScalarNode, path: Path) -> Any:
        if path[-1:] in (("defaultMode",), ("mode",)) and re.fullmatch("0[0-7]+", node.value):
            return int(node.value, 8)  # as kubectl reads a file's mode
        return super()._scalar(node, path)


def read(file: str) -> Manifest:
    if not os.path.exists(file):
        raise ValueError(f"The patch file {file} does not exist.")
    document = _PatchFile(file, _is_text)
    for key in (key for key in document.data if key not in _KEYS):
        place = document.place_of((key,))
        raise ValueError(f"{place}: a Job has no key {key!r}. {suggestion(key, _KEYS)} {_SHAPE}")
    return document.data


def _is_text(path: Path) -> bool:
    if "onExitCodes" in path:
        return False
    return path[-1:] == ("value",) or (len(path) > 1 and path[-2] in _MAPS_OF_TEXT)


def apply(job: Manifest, changes: Manifest) -> Manifest:
    """kubectl knows by which key each list is merged. With --local it contacts nothing."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(changes, file)
        file.flush()
        words = ["patch", "--local", "--filename=-", f"--patch-file={file.name}", "--output=json"]
        try:
            patched: Manifest = json.loads(Kubectl().call(*words, given=job))
        except KubectlError as error:
            raise errors.Error(f"The patch does not fit a Job. {error}") from None
    _check_type(patched, "metadata", dict, "`key: value` lines")
    if _identity(patched) != _identity(job):
        raise ValueError(
            "A patch cannot change the Job's kind, name or namespace. Use --run and --namespace."
        )
    match patched:
        case {"spec": {"template": {"spec": {"containers": containers} as pod}}} if containers:
            _check_lists(pod, "containers", "initContainers", "volumes")
        case _:
            raise ValueError(f"The patch leaves the Job with no containers. {_SHAPE}")
    for container in (*pod["containers"], *pod.get("initContainers", ())):
        _check_lists(container, "env", "volumeMounts")
        _check_type(container, "workingDir", str, "a path")
        for key in ("command", "args"):
            _check_type(container, key, list, "a list of words, like [python, train.py]")
    return patched


def _identity(job: Manifest) -> list[object]:
    metadata = job.get("metadata") or {}
    return [job.get("apiVersion"), job.get("kind"), metadata.get("name"), metadata.get("namespace")]


def _check_type(part: Manifest, key: str, kind: type, wanted: str) -> None:
    """kubectl lets any value replace another."""
    if key in part and not isinstance(part[key], kind):
        raise ValueError(f"In the patch, {key} must be {wanted}.")


def _check_lists(part: Manifest, *keys: str) -> None:
    for key in keys:
        items = part.get(key, [])
        if not isinstance(items, list) or not all(isinstance(it, dict) and "name" in it for it in items):
            raise ValueError(f"In the patch, {key} must be a list whose items each begin with `- name:`.")
