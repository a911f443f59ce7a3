"""Building a Beaker experiment spec, and submitting it."""

from collections.abc import Mapping, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.launch.beaker_settings import Settings
from determined_lite._internal.launch.beaker_tasks import Task
from determined_lite._internal.schedulers.beaker import client_settings
from determined_lite._internal.util.extras import missing_extra
from determined_lite._internal.util.secrets import mask_text

try:
    import beaker
    import grpc
    import requests
    from beaker import beaker_pb2
    from beaker.exceptions import BeakerError
except ImportError as error:
    raise missing_extra("det-lite launch beaker", "beaker") from error

_RESULTS = "/results"
_DEADLINE_SECONDS = 30
_HOOK_SECRETS = {"beaker": "BEAKER_TOKEN", "slack": "SLACK_WEBHOOK_URL", "comet": "COMET_API_KEY"}


class Unconfirmed(errors.Error):
    """Beaker may have created the experiment."""


def optional_secrets(settings: Settings) -> list[str]:
    """The variables that are set from secrets, where the workspace has them."""
    hooks = [hook.partition(":")[0].lower() for hook in settings.hook]
    names = ["HF_TOKEN", "WANDB_API_KEY", *(name for hook, name in _HOOK_SECRETS.items() if hook in hooks)]
    return [name for name in names if name not in settings.env and name not in settings.secret]


def experiment_spec(settings: Settings, tasks: Sequence[Task], secrets: Mapping[str, str]) -> dict[str, Any]:
    spec = beaker.BeakerExperimentSpec(
        description=settings.description,
        budget=settings.budget,
        tasks=[_task_spec(settings, task, secrets) for task in tasks],
        retry=beaker.BeakerRetrySpec(allowed_task_retries=settings.retries) if settings.retries else None,
    )
    return spec.to_json()


def _task_spec(settings: Settings, task: Task, secrets: Mapping[str, str]) -> beaker.BeakerTaskSpec:
    image = str(settings.image)
    in_registry = image.startswith("docker://")
    replicated: dict[str, Any] = {
        "replicas": settings.nodes,
        "leader_selection": True,
        "host_networking": True,
        "propagate_failure": True,
        "propagate_preemption": True,
        "synchronized_start_timeout": "5m",
    }
    return beaker.BeakerTaskSpec.new(
        task.name,
        cluster=list(settings.cluster),
        beaker_image=None if in_registry else image,
        docker_image=image.removeprefix("docker://") if in_registry else None,
        result_path=_RESULTS,
        priority=settings.priority,
        # Beaker has replaced its `preemptible` field by these two.
        min_runtime=settings.min_runtime or ("0s" if settings.preemptible else None),
        auto_resume=True if settings.preemptible or settings.min_runtime else None,
        command=["/bin/sh", "-c", task.script, task.name],
        arguments=list(task.words),
        env_vars=[
            *(beaker.BeakerEnvVar(name, value=value) for name, value in task.environment.items()),
            *(beaker.BeakerEnvVar(name, secret=secret) for name, secret in secrets.items()),
        ],
        datasets=[
            beaker.BeakerDataMount.new(mount.target, mount.sub_path, **{mount.kind: mount.source})
            for mount in settings.mounts()
        ],
        resources=beaker.BeakerTaskResources(gpu_count=settings.gpus, shared_memory=settings.shared_memory),
        **(replicated if settings.nodes > 1 else {}),
    )


def submit(settings: Settings, tasks: Sequence[Task]) -> str:
    """Returns the experiment's URL."""
    client_settings()  # Raises for a missing config file, which the library would ignore.
    try:
        client = beaker.Beaker.from_env(check_for_upgrades=False)
    except BeakerError as error:
        raise errors.Error(f"Beaker is not set up here: {error}. Run `beaker account login`.") from None
    with client:
        workspace = _workspace_id(client, settings.workspace or client.config.default_workspace)
        spec = experiment_spec(settings, tasks, _secrets_to_pass(client, workspace, settings))
        try:
            # experiment.create() makes a second request, which can fail or hang after a successful submit.
            path = f"workspaces/{workspace}/experiments"
            reply = client.experiment.http_request(path, method="POST", data=spec, timeout=_DEADLINE_SECONDS)
            return f"{client.config.agent_address}/ex/{reply.json()['id']}"
        except BeakerError as error:
            raise errors.Error(f"Beaker refused the experiment: {error}") from None
        except requests.RequestException as error:
            raise Unconfirmed(
                f"Beaker did not confirm the experiment ({mask_text(str(error))}). It may have been "
                "created, so look in the workspace before you launch again."
            ) from None


def _workspace_id(client: beaker.Beaker, workspace: str | None) -> str:
    if not workspace:
        raise ValueError("Your Beaker config has no default workspace. Give --workspace ORG/NAME.")
    owner, slash, name = workspace.partition("/")
    if not slash:
        return workspace
    request = beaker_pb2.ResolveWorkspaceNameRequest(owner_name=owner, workspace_name=name)
    return str(_call(client, "ResolveWorkspaceName", request, f"the workspace {workspace}").workspace_id)


def _secrets_to_pass(client: beaker.Beaker, workspace: str, settings: Settings) -> dict[str, str]:
    existing: set[str] = set()
    request = beaker_pb2.ListSecretsRequest(
        options=beaker_pb2.ListSecretsRequest.Opts(workspace_id=workspace)
    )
    while True:
        page = _call(client, "ListSecrets", request, "the workspace's secrets")
        existing.update(secret.name for secret in page.secrets)
        if not page.next_page_token:
            break
        request.next_page_token = page.next_page_token
    for variable, secret in settings.secret.items():
        if secret not in existing:  # The error omits it, in case the user gave the secret's value.
            raise ValueError(
                f"The workspace lacks the secret that is named for {variable}. Create it with "
                "`beaker secret write`, and give its name, not its value."
            )
    # In a shared workspace, each person's secrets begin with their name.
    user = _call(client, "GetUser", beaker_pb2.GetUserRequest(), "your account").user.name
    found = {
        variable: secret
        for variable in optional_secrets(settings)
        for secret in (variable, f"{user}_{variable}")
        if secret in existing
    }
    return {**found, **settings.secret}


def _call(client: beaker.Beaker, method: str, request: object, subject: str) -> Any:
    """Call gRPC directly, because the library's wrappers have no deadline and retry for ever."""
    credentials = [("authorization", f"bearer {client.config.user_token}")]
    try:
        return getattr(client.service, method)(request, metadata=credentials, timeout=_DEADLINE_SECONDS)
    except grpc.RpcError as error:
        raise errors.Error(
            f"Beaker could not look up {subject} ({error.code().name}: {error.details()}). "
            "Nothing was submitted."
        ) from None
