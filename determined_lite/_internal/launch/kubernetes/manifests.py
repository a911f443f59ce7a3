"""The Job and the Service of a launch. Making them contacts nothing."""

import math
import os
import re
from typing import Any, NamedTuple

from determined_lite._internal.launch.job import SECRET_VARIABLE
from determined_lite._internal.launch.kubernetes import checks, patch
from determined_lite._internal.launch.kubernetes.settings import Manifest, Settings
from determined_lite._internal.launch.kubernetes.workload import EXPERIMENT_PATH, Workload, digest
from determined_lite._internal.schedulers.kubernetes import INDEX_VARIABLE, UID_VARIABLE
from determined_lite._internal.stopping.exit_code import EXIT_CANCELLED, EXIT_PERMANENT, EXIT_PREEMPTED

CONTAINER = "main"
SECRET_KEY = "job-secret"
NAME_LABEL = "det-lite/job"  # on the Job, its pods and its Service
UID_LABEL = "batch.kubernetes.io/controller-uid"
LAUNCH_ANNOTATION = "det-lite/launch"  # equal for launches with the same options
# 126 and 127 are for a command that cannot be started.
FINAL_EXIT_CODES = (EXIT_PERMANENT, 126, 127, EXIT_CANCELLED)

_EXPERIMENT_ANNOTATION = "det-lite/experiment"
# After its own grace, the supervisor signals the command and records the outcome.
_SECONDS_AFTER_GRACE = 30
# A pod's host name is the Job's name and its index, and has at most 63 characters.
_LONGEST_TITLE = 40


class Manifests(NamedTuple):
    job: Manifest
    service: Manifest | None  # Search workers need none, because they meet only in the storage.


def render(workload: Workload, settings: Settings, grace: float) -> Manifests:
    """Raises `ValueError` for a launch that cannot work."""
    name = object_name(workload)
    # Each Job's Secret has a name of its own, so no pod reads that of an earlier Job.
    job = _job(name, workload, settings, grace, secret=f"{name}-{os.urandom(4).hex()}")
    # Later launches compare only what would be the same for them, and a generated run name holds the time.
    comparable = _job(name, workload._replace(new_run=None), settings, grace, secret=name)
    changes = patch.read(settings.patch) if settings.patch else None
    job["metadata"]["annotations"] = {LAUNCH_ANNOTATION: digest(comparable, changes)}
    if changes:
        job = patch.apply(job, changes)
    checks.check_job(job, CONTAINER, workload.storage)
    return Manifests(job, _service(name, settings) if workload.experiment is None else None)


def object_name(workload: Workload) -> str:
    """A name that is valid for a Service, whose rules are the strictest."""
    title = re.sub("[^a-z0-9]+", "-", workload.title.lower()).strip("-")
    title = title if title[:1].isalpha() else f"run-{title}"
    return f"{title[:_LONGEST_TITLE].rstrip('-')}-{workload.identity}"


def awaited_secret(job: Manifest) -> str | None:
    """The name of the Secret that the Job's pods expect from the launcher, if they expect one."""
    containers, start = job["spec"]["template"]["spec"]["containers"], job["metadata"]["name"]
    for variable in (variable for container in containers for variable in container.get("env", ())):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": str(name), "key": key}}} if key == SECRET_KEY:
                if re.fullmatch(f"{start}-[0-9a-f]{{8}}", name):
                    return name
    return None


def _job(name: str, workload: Workload, settings: Settings, grace: float, secret: str) -> Manifest:
    is_search = workload.experiment is not None
    volumes, mounts = _volumes(settings, is_search)
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(grace) + _SECONDS_AFTER_GRACE,
        # The supervisor is then not process 1, which would have to reap orphans and ignores an early SIGTERM.
        "shareProcessNamespace": True,
        "subdomain": None if is_search else name,
        "serviceAccountName": settings.service_account,
        "nodeSelector": settings.node_labels(),
        "tolerations": settings.tolerations(),
        "containers": [{**_container(name, workload, settings, secret), "volumeMounts": mounts}],
        "volumes": volumes,
    }
    about_pod = {"labels": {NAME_LABEL: name}, "annotations": {_EXPERIMENT_ANNOTATION: workload.experiment}}
    labels = {NAME_LABEL: name, "kueue.x-k8s.io/queue-name": settings.queue}
    spec = {
        "completionMode": "Indexed",
        "completions": workload.pods,
        "parallelism": workload.pods,
        "suspend": True if settings.queue else None,  # Kueue resumes it once it is admitted.
        **_policies(settings.retries, is_search),
        "template": {"metadata": about_pod, "spec": pod},
    }
    metadata = {"name": name, "namespace": settings.namespace, "labels": labels}
    return dict(_pruned({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}))


def _policies(retries: int, is_search: bool) -> Manifest:
    def on_exit(action: str, *codes: int) -> Manifest:
        return {
            "action": action,
            "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": sorted(codes)},
        }

    # The first rule that matches decides, so a pod that is evicted while it is cancelled stays cancelled.
    rules = [
        on_exit("FailJob", *FINAL_EXIT_CODES),
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        on_exit("Ignore", EXIT_PREEMPTED),
    ]
    return {
        "podFailurePolicy": {"rules": rules},
        "podReplacementPolicy": "Failed",  # A replacement waits until the last save is over.
        # With one count for the whole Job, each pod that left would double the delay for all the others.
        "backoffLimitPerIndex": retries,
        "maxFailedIndexes": 0,
        # A pod exits with 0 only if the run is complete. A later replacement would wait for it in vain.
        "successPolicy": None if is_search else {"rules": [{"succeededCount": 1}]},
    }


def _container(name: str, workload: Workload, settings: Settings, secret: str) -> Manifest:
    variables = {**workload.environment, **({"DET_LITE_RUN": workload.new_run} if workload.new_run else {})}
    env: list[Manifest] = [{"name": key, "value": _literal(value)} for key, value in variables.items()]
    env += settings.secret_variables()
    options = []
    if settings.nodes > 1:
        options += [f"--nodes={settings.nodes}", f"--node-rank=$({INDEX_VARIABLE})"]
        options += [f"--master-addr={name}-0.{name}"]
        if not any(variable["name"] == SECRET_VARIABLE for variable in env):
            # Any pod of the cluster can connect to the ranks, and with this it could run code in them.
            source = {"secretKeyRef": {"name": secret, "key": SECRET_KEY}}
            env.append({"name": SECRET_VARIABLE, "valueFrom": source})
    return {
        "name": CONTAINER,
        "image": settings.image,
        "workingDir": settings.workdir,
        "command": ["det-lite", "run"],
        "args": [*options, *map(_literal, workload.arguments)],
        "env": [
            {"name": UID_VARIABLE, "valueFrom": _own_field(f"metadata.labels['{UID_LABEL}']")},
            *env,
        ],
        "envFrom": settings.whole_secrets(),
        "resources": settings.resources(),
    }


def _volumes(settings: Settings, is_search: bool) -> tuple[list[Manifest], list[Manifest]]:
    """The pod's volumes, and the container's mounts of them."""
    wanted = [(settings.shared_memory_volume(), {"mountPath": "/dev/shm"}), *settings.mounts()]
    if is_search:
        text = _own_field(f"metadata.annotations['{_EXPERIMENT_ANNOTATION}']")
        copy = {"downwardAPI": {"items": [{"path": EXPERIMENT_PATH.name, **text}]}}
        wanted.append((copy, {"mountPath": str(EXPERIMENT_PATH.parent)}))
    sources: list[Manifest] = []
    mounts = []
    for source, place in wanted:
        if source not in sources:  # A pod with two volumes of one claim may never start.
            sources.append(source)
        mounts.append({"name": f"volume-{sources.index(source)}", **place})
    return [{"name": f"volume-{index}", **source} for index, source in enumerate(sources)], mounts


def _service(name: str, settings: Settings) -> Manifest:
    """It gives each pod the name HOST.SERVICE, from the moment that the pod has an address."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {NAME_LABEL: name}}
    metadata = {"name": name, "namespace": settings.namespace, "labels": {NAME_LABEL: name}}
    return dict(_pruned({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}))


def _own_field(path: str) -> Manifest:
    return {"fieldRef": {"fieldPath": path}}


def _literal(text: str) -> str:
    """In arguments and variables, Kubernetes replaces $(NAME) by a variable's value, and $$ by $."""
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{text!r} is not UTF-8 text, so a manifest cannot hold it.")
    return text.replace("$", "$$")


def _pruned(value: Any) -> Any:
    """A copy without the keys that have no value."""
    if isinstance(value, dict):
        items = ((key, _pruned(item)) for key, item in value.items())
        return {key: item for key, item in items if item not in (None, "", [], {})}
    return list(map(_pruned, value)) if isinstance(value, list) else value
