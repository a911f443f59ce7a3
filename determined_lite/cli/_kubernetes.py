"""`det-lite launch kubernetes`."""

import json
import sys
from typing import Annotated, Any

import typer

from determined_lite import errors
from determined_lite._internal.hooks import attached
from determined_lite._internal.launch.job import DEFAULT_GRACE, as_options
from determined_lite._internal.launch.kubernetes.settings import DEFAULT_RETRIES, Settings
from determined_lite._internal.stopping.exit_code import EXIT_CANCELLED
from determined_lite.cli import _experiment_options, _options, _text


def _option(metavar: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **more)


def kubernetes(
    image: Annotated[str, _option("NAME", "An image that has det-lite and your code.")],
    command: _options.Command = None,
    name: _options.RunName = None,
    storage: Annotated[
        str | None, _option("URL", "A bucket, or a folder on a mount. Default: DET_LITE_STORAGE.")
    ] = None,
    namespace: Annotated[str | None, _option("NAME", "Default: the context's.", "--namespace", "-n")] = None,
    context: Annotated[str | None, _option("NAME", "Default: kubectl's current one.")] = None,
    nodes: Annotated[int, _option("N", "How many pods train together. Default: 1.", min=1)] = 1,
    gpus: Annotated[str | None, _option("[RESOURCE:]N", "For each pod; each gets a rank.")] = None,
    cpus: Annotated[float | None, _option("N", "For each pod.", min=0.001)] = None,
    memory: Annotated[str | None, _option("SIZE", "For each pod, like 64G.")] = None,
    shared_memory: Annotated[str | None, _option("SIZE", "A limit for /dev/shm. Default: none.")] = None,
    node_selector: Annotated[list[str] | None, _option("KEY=VALUE", "A node's label. Repeatable.")] = None,
    toleration: Annotated[
        list[str] | None, _option("KEY[=VALUE][:EFFECT]", "A taint to tolerate. Repeatable.")
    ] = None,
    service_account: Annotated[str | None, _option("NAME", "The pods' service account.")] = None,
    queue: Annotated[str | None, _option("NAME", "A Kueue queue to wait in.")] = None,
    mount: Annotated[
        list[str] | None, _option("MOUNT", "pvc://CLAIM:/PATH, /HOST_PATH:/PATH or /PATH. Repeatable.")
    ] = None,
    workdir: Annotated[str | None, _option("PATH", "Where the command starts. Default: the image's.")] = None,
    env: Annotated[
        list[str] | None, _option("NAME[=VALUE]", "A variable; by default with your value. Repeatable.")
    ] = None,
    secret: Annotated[
        list[str] | None,
        _option("NAME=SECRET/KEY", "A variable from a Secret. SECRET alone gives all its keys. Repeatable."),
    ] = None,
    patch: Annotated[str | None, _option("FILE", "A part of a Job manifest, merged into ours.")] = None,
    retries: Annotated[
        int, _option("N", f"How often a failed pod is replaced. Default: {DEFAULT_RETRIES}.", min=0)
    ] = DEFAULT_RETRIES,
    nproc_per_node: _options.NprocPerNode = None,
    max_restarts: _options.MaxRestarts = None,
    grace: _options.Grace = None,
    hang_timeout: _options.HangTimeout = None,
    as_determined: _options.AsDetermined = None,
    hook: _options.Hooks = None,
    workers: _experiment_options.Workers = None,
    config: _experiment_options.Config = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the manifests, and contact nothing.")
    ] = False,
    follow: Annotated[
        bool,
        typer.Option("--follow", "-f", help="Show the output, and exit as the Job does. Ctrl-C leaves it."),
    ] = False,
) -> None:
    """Submit a command to Kubernetes as a Job. An evicted pod saves, and its replacement continues."""
    # Imported here because pydantic would slow `det-lite --help`, which loads every command.
    from determined_lite._internal.launch.kubernetes import manifests, workload
    from determined_lite._internal.launch.kubernetes.follow import Follower
    from determined_lite._internal.launch.kubernetes.kubectl import Kubectl, KubectlError
    from determined_lite._internal.launch.kubernetes.submit import secret_command, submit

    settings = Settings(
        image=image,
        namespace=namespace,
        nodes=nodes,
        gpus=gpus,
        cpus=cpus,
        memory=memory,
        shared_memory=shared_memory,
        workdir=workdir,
        service_account=service_account,
        queue=queue,
        retries=retries,
        node_selector=node_selector or (),
        toleration=toleration or (),
        mount=mount or (),
        env=env or (),
        secret=secret or (),
        patch=patch,
    )
    environment = attached.environment(hook)
    options = as_options({"grace": grace, "hang-timeout": hang_timeout})
    if as_determined is not None:
        options.append("--as-determined" if as_determined else "--no-as-determined")
    if command and _options.is_experiment_file(command):
        _experiment_options.refuse_for_experiment(nproc_per_node=nproc_per_node)
        work = workload.for_experiment(
            command[0],
            _experiment_options.overrides(config, name, max_restarts),
            settings,
            storage=storage,
            workers=workers or 1,
            options=options,
            environment=environment,
        )
    else:
        _experiment_options.refuse_for_command(workers=workers, config=config)
        work = workload.for_command(
            command or [],
            settings,
            run=name,
            storage=storage,
            nproc_per_node=nproc_per_node,
            options=[*options, *as_options({"max-restarts": max_restarts})],
            environment=environment,
        )
    objects = manifests.render(work, settings, DEFAULT_GRACE if grace is None else grace)
    kubectl = Kubectl(context, namespace)
    if dry_run:
        print(
            json.dumps({"apiVersion": "v1", "kind": "List", "items": list(filter(None, objects))}, indent=2)
        )
        if awaited := manifests.awaited_secret(objects.job):
            print(
                "det-lite: The pods need a Secret, which a launch creates and a dry run does not print. "
                "If you apply these manifests yourself, the pods will not start until you run:\n"
                f"    {secret_command(awaited, kubectl)}",
                file=sys.stderr,
            )
        return

    job = submit(objects, kubectl)
    print(f"Job: {job.name}\nNamespace: {job.kubectl.namespace}")
    if work.new_run is None:
        print(f"{'Run' if work.experiment is None else 'Experiment'}: {_text.plain(work.title)}")
    sys.stdout.flush()
    if follow:
        try:
            raise typer.Exit(Follower(job, _show_line).run())
        except KubectlError as error:
            raise errors.Error(f"Job {job.name} goes on, but cannot be followed. {error}") from None
        except KeyboardInterrupt:
            print(f"\nJob {job.name} goes on. To end it: {job.command('delete')}", file=sys.stderr)
            raise typer.Exit(EXIT_CANCELLED) from None


def _show_line(line: str) -> None:
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()
