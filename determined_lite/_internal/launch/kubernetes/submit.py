"""Creating a launch's Job. All launches of one run name it alike, so a namespace never has two."""

import json
import logging
import os
import shlex
import time
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.launch.job import SECRET_VARIABLE
from determined_lite._internal.launch.kubernetes.kubectl import Kubectl, KubectlError
from determined_lite._internal.launch.kubernetes.manifests import (
    LAUNCH_ANNOTATION,
    NAME_LABEL,
    SECRET_KEY,
    Manifests,
    awaited_secret,
)
from determined_lite._internal.launch.kubernetes.settings import Manifest

logger = logging.getLogger(__name__)

POLL_SECONDS = 2.0

_SECRET_BYTES = 24
# A Job has one of the last two while its remaining pods are being ended.
_ENDING = {"Complete", "Failed", "SuccessCriteriaMet", "FailureTarget"}


class Submitted(NamedTuple):
    name: str
    uid: str
    kubectl: Kubectl

    def command(self, verb: str) -> str:
        """What the user can type to get or delete the Job."""
        return shlex.join(self.kubectl.command(verb, "job", self.name))


def submit(manifests: Manifests, kubectl: Kubectl) -> Submitted:
    """Replace an earlier Job that has ended. One that still runs is kept, if it has the same options."""
    name = manifests.job["metadata"]["name"]
    job = kubectl.get("job", name)
    if job and not (true_conditions(job).keys() & _ENDING or "deletionTimestamp" in job["metadata"]):
        submitted = _submitted(job, kubectl)
        if _launch(job) != _launch(manifests.job):
            raise errors.RunInUse(
                f"Job {name} is already working on this, with other options. Have it save and end with "
                f"`{submitted.command('delete')}`, and launch again."
            )
        logger.info("Job %s has been submitted before, and has not ended.", name)
        _equip(job, manifests.service, submitted.kubectl)  # The first launch may have been interrupted.
        return submitted

    if job:
        _delete(job, kubectl)
    _wait_until_gone(name, kubectl)
    created = json.loads(kubectl.call("create", "--filename=-", "--output=json", given=manifests.job))
    submitted = _submitted(created, kubectl)
    try:
        if manifests.service:  # The cluster may be about to delete the earlier Job's.
            kubectl.call("delete", "service", name, "--ignore-not-found")
        _equip(created, manifests.service, submitted.kubectl)
    except (KubectlError, KeyboardInterrupt):  # Its pods would hold their GPUs, and never meet.
        kubectl.call("delete", "job", name)
        raise
    return submitted


def secret_command(name: str, kubectl: Kubectl) -> str:
    """What the user can type to create a Job's Secret. The pipe keeps its value out of `ps`."""
    create = kubectl.command("create", "secret", "generic", name, f"--from-file={SECRET_KEY}=/dev/stdin")
    return f"openssl rand -hex {_SECRET_BYTES} | {shlex.join(create)}"


def true_conditions(subject: Manifest) -> dict[str, Manifest]:
    conditions = subject.get("status", {}).get("conditions", ())
    return {condition["type"]: condition for condition in conditions if condition["status"] == "True"}


def has_ended(pod: Manifest) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def _submitted(job: Manifest, kubectl: Kubectl) -> Submitted:
    about = job["metadata"]
    return Submitted(about["name"], about["uid"], kubectl._replace(namespace=about["namespace"]))


def _launch(job: Manifest) -> object:
    return job["metadata"].get("annotations", {}).get(LAUNCH_ANNOTATION)


def _delete(job: Manifest, kubectl: Kubectl) -> None:
    """Name it by its uid, because another launch may have replaced it since it was read."""
    about = job["metadata"]
    logger.info("Replacing the earlier Job %s, which has ended.", about["name"])
    url = f"/apis/batch/v1/namespaces/{about['namespace']}/jobs/{about['name']}"
    options = {"preconditions": {"uid": about["uid"]}, "propagationPolicy": "Background"}
    kubectl.call("delete", f"--raw={url}", "--filename=-", given=options)


def _wait_until_gone(name: str, kubectl: Kubectl) -> None:
    """The pods of a deleted Job go on until they have saved, and hold the run and their host names."""
    shown: list[str] = []
    while True:
        pods = kubectl.select("pods", f"--selector={NAME_LABEL}={name}")
        if not (left := [pod["metadata"]["name"] for pod in pods if not has_ended(pod)]):
            return
        job = kubectl.get("job", name)
        if job and "deletionTimestamp" not in job["metadata"]:
            raise errors.RunInUse(f"Another launch has just submitted Job {name}.")
        if left != shown:
            logger.info("Waiting for the earlier Job's pods to end: %s", ", ".join(shown := left))
        time.sleep(POLL_SECONDS)


def _equip(job: Manifest, service: Manifest | None, kubectl: Kubectl) -> None:
    """Give the Job its Secret and its Service. It owns them, so the cluster deletes them together."""
    about = job["metadata"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": about["name"], "uid": about["uid"]}

    def owned(part: Manifest) -> Manifest:
        return {**part, "metadata": {**part["metadata"], "ownerReferences": [owner]}}

    if name := awaited_secret(job):
        data = {SECRET_KEY: os.urandom(_SECRET_BYTES).hex()}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}
        try:
            kubectl.call("create", "--filename=-", given=owned(secret))
        except KubectlError as error:
            if "(AlreadyExists)" not in str(error):  # An existing one stays, since pods may have read it.
                raise KubectlError(
                    f"{error}\nThe pods need a job secret. If you may not create Secrets, name one that "
                    f"exists with --secret {SECRET_VARIABLE}=SECRET/KEY."
                ) from None
    if service:
        kubectl.call("apply", "--filename=-", given=owned(service))
