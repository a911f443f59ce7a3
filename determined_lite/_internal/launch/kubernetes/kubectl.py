"""Calling kubectl, which knows the user's clusters and how to log in to them."""

import json
import logging
import shutil
import subprocess
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.launch.kubernetes.settings import Manifest

logger = logging.getLogger(__name__)


class KubectlError(errors.Error):
    """kubectl has failed. The message holds what it said."""


class Kubectl(NamedTuple):
    """kubectl for one namespace. What is None comes from the user's kubeconfig."""

    context: str | None = None
    namespace: str | None = None

    def command(self, *words: str) -> list[str]:
        options = [f"--{name}={value}" for name, value in self._asdict().items() if value]
        return ["kubectl", *options, *words]

    def call(self, *words: str, given: Manifest | None = None) -> str:
        """Returns the output. `given` is for `--filename=-`."""
        if shutil.which("kubectl") is None:
            raise errors.Error(
                "There is no kubectl on this machine. Only --dry-run without --patch needs none."
            )
        done = subprocess.run(
            self.command(*words),
            input=json.dumps(given) if given else None,  # Otherwise a login may read the terminal.
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            raise KubectlError(f"kubectl {words[0]} failed: {done.stderr.strip()}")
        if given and done.stderr.strip():  # such as a security policy's warning about the manifest
            logger.warning("%s", done.stderr.strip())
        return done.stdout

    def get(self, kind: str, name: str) -> Manifest | None:
        text = self.call("get", kind, name, "--ignore-not-found", "--output=json")
        return dict(json.loads(text)) if text.strip() else None

    def select(self, kind: str, selector: str) -> list[Manifest]:
        """`selector` is a whole option, such as --selector=KEY=VALUE."""
        return list(json.loads(self.call("get", kind, selector, "--output=json"))["items"])
