"""The hook for Weights & Biases."""

import os
from typing import ClassVar

from determined_lite._internal.hooks import settings
from determined_lite._internal.hooks.trackers.tracker import Tracker


class WandB(Tracker):
    """Logs hparams and metrics to one W&B run, across all attempts. Needs the `wandb` extra.

    Args:
        project: The default is `WANDB_PROJECT`, then that of earlier attempts.
        entity: The default is `WANDB_ENTITY`, then that of earlier attempts.
        name: The default is `WANDB_NAME`, then the run's name.
        id: An existing W&B run to continue. The default is `WANDB_RUN_ID`, then the one in the record.
        mode: "online", "offline" (for `det-lite sync`) or "disabled". The default is `WANDB_MODE`.
        dir: Where local files go. The default is `WANDB_DIR`, then the storage if that is a folder,
            then the user data folder.
    """

    _tracker = _module = "wandb"
    _key_variables = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC")
    _key_files = ("~/.netrc", "~/_netrc")
    _variables: ClassVar[dict[str, str]] = {
        "id": "WANDB_RUN_ID",
        "project": "WANDB_PROJECT",
        "owner": "WANDB_ENTITY",
        "name": "WANDB_NAME",
        "dir": "WANDB_DIR",
    }

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        id: str | None = None,
        mode: str | None = None,
        dir: str | os.PathLike[str] | None = None,
    ) -> None:
        settings.check_types(self, str, project=project, entity=entity, name=name, id=id)
        super().__init__(mode, dir, project=project, owner=entity, name=name, id=id)

    def check(self) -> None:
        super().check()
        project = self._setting("project") or ""
        if self._mode != "disabled" and (len(project) > 128 or set(project) & set("/\\#?%:")):
            raise ValueError(
                f"W&B refuses the project {project!r}. Use at most 128 characters, and none of / \\ # ? % :"
            )

    def _default_mode(self) -> str:
        mode = os.environ.get("WANDB_MODE") or "online"
        mode = {"dryrun": "offline", "run": "online", "shared": "online"}.get(mode, mode)
        settings.check_choice("WANDB_MODE", mode, ("online", "offline", "disabled"))
        return mode
