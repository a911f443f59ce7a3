"""`det-lite import`."""

import json
import os
import pathlib
from typing import Annotated

import typer

from determined_lite._internal.maintenance import foreign, importing
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import check_name
from determined_lite.cli import _options


def import_checkpoint(
    path: Annotated[str, typer.Argument(metavar="PATH", show_default=False)],
    run: Annotated[str, typer.Option("--run", metavar="NAME", help="The run that it begins.")],
    storage: _options.Storage = None,
    step: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Its step, if its files do not say.")
    ] = None,
    wandb_id: Annotated[
        str | None, typer.Option(metavar="ID", help="The W&B run to continue. Default: the folder's.")
    ] = None,
    no_wandb: Annotated[bool, typer.Option("--no-wandb", help="Continue no W&B run.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what it is, and copy nothing.")] = False,
    as_json: _options.Json = False,
) -> None:
    """Adopt existing work, so that a run continues from it. The original files are left as they are.

    PATH is a checkpoint file or folder, or a folder of Lightning or Transformers checkpoints, of which the
    newest complete one is taken. Nothing is unpickled.
    """
    check_name(run, "run name")
    if wandb_id is not None and no_wandb:
        raise ValueError("Give --wandb-id or --no-wandb, not both.")
    if not path or "://" in path:
        raise ValueError("PATH must be a local file or folder. Download the checkpoint first.")
    given = pathlib.Path(os.path.abspath(os.path.expanduser(path)))
    found = foreign.find_checkpoint(given)
    if step is not None:
        if found.step not in (None, step):
            raise ValueError(f"{found.path} is of step {found.step}, not {step}. Leave --step out.")
        found = found._replace(step=step)
    if wandb_id is None and not no_wandb:
        wandb_id = foreign.find_wandb_id(given, found)

    store = open_store(storage)
    importing.check_import(store, run, wandb_id)
    uuid = None if dry_run else importing.import_checkpoint(store, run, found, wandb_id)
    facts = {"run": run, "path": str(found.path), "steps_completed": found.step, "wandb_id": wandb_id}
    if as_json:
        print(json.dumps({**facts, "uuid": uuid}, indent=2))
        return
    at = "" if found.step is None else f" at step {found.step}"
    tracker = "" if wandb_id is None else f", with the W&B id {wandb_id}"
    print(f"{'Would import' if dry_run else 'Imported'} {found.path}{at} as run {run}{tracker}.")
    if uuid:
        print(f"Checkpoint {uuid} is in {store.url}. To continue from it, give your script that run's name.")
