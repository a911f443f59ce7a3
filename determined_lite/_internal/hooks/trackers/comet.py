"""The hook for Comet."""

import os
from typing import ClassVar

from determined_lite._internal.hooks import settings
from determined_lite._internal.hooks.trackers.tracker import Tracker


class Comet(Tracker):
    """Logs hparams and metrics to one Comet experiment, across all attempts. Needs the `comet` extra.

    Args:
        project: The default is `COMET_PROJECT_NAME`, then that of earlier attempts.
        workspace: The default is `COMET_WORKSPACE`, then that of earlier attempts.
        name: The default is `COMET_START_EXPERIMENT_NAME`, then the run's name.
        id: The key of an existing experiment to continue. The default is `COMET_EXPERIMENT_KEY`, then
            the one in the record.
        mode: "online", "offline" (for `det-lite sync`) or "disabled". The default is online, unless
            `COMET_START_ONLINE` is 0.
        dir: Where local files go. The default is `COMET_OFFLINE_DIRECTORY`, then the storage if that is
            a folder, then the user data folder.
    """

    _tracker = "comet"
    _module = "comet_ml"
    _key_variables = ("COMET_API_KEY", "COMET_CONFIG", "COMET_INI")
    _key_files = ("~/.comet.config", ".comet.config", ".env")
    _variables: ClassVar[dict[str, str]] = {
        "id": "COMET_EXPERIMENT_KEY",
        "project": "COMET_PROJECT_NAME",
        "owner": "COMET_WORKSPACE",
        "name": "COMET_START_EXPERIMENT_NAME",
        "dir": "COMET_OFFLINE_DIRECTORY",
    }

    def __init__(
        self,
        project: str | None = None,
        workspace: str | None = None,
        name: str | None = None,
        id: str | None = None,
        mode: str | None = None,
        dir: str | os.PathLike[str] | None = None,
    ) -> None:
        settings.check_types(self, str, project=project, workspace=workspace, name=name, id=id)
        super().__init__(mode, dir, project=project, owner=workspace, name=name, id=id)

    def _default_mode(self) -> str:
        return "offline" if os.environ.get("COMET_START_ONLINE", "").lower() in ("0", "false") else "online"
