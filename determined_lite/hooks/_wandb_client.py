"""The calls to the W&B library. Only a `ClientProcess` imports this."""

import sys
from typing import TYPE_CHECKING, Any

import wandb

from determined_lite.hooks import _client_process as files

if TYPE_CHECKING:
    from determined_lite.hooks._sidecar import Sidecar

_AXIS = "steps_completed"


class Client:
    def __init__(self, sidecar: "Sidecar") -> None:
        self._sidecar = sidecar

    def start(
        self,
        id: str,
        owner: str | None,
        project: str | None,
        name: str,
        config: dict[str, Any],
        arguments: list[str],
    ) -> None:
        folder = self._sidecar.folder
        assert folder is not None
        (folder / files.OUTPUT).mkdir(exist_ok=True)
        sys.argv = arguments  # W&B shows these as the run's command
        settings = wandb.Settings(
            console="off",
            symlink=False,
            save_code=False,
            program=arguments[0],
            finish_timeout=100,
        )
        self._run = wandb.init(
            id=id,
            entity=owner,
            project=project,
            name=name,
            dir=folder / files.OUTPUT,
            mode="offline" if self._sidecar.offline else "online",
            resume="allow",  # offline too, or the upload of a later attempt would not append
            settings=settings,
        )
        self.configure(config)
        # W&B drops what is logged below its highest `step=`, as is normal after a resume.
        self._run.define_metric(_AXIS)
        self._run.define_metric("*", step_metric=_AXIS)
        if not self._run.offline:
            (folder / files.ONLINE).touch()
            self._sidecar.tell(url=self._run.url)

    def configure(self, config: dict[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)  # type: ignore[no-untyped-call]

    def log(self, step: int, values: dict[str, Any]) -> None:
        self._run.log({**values, _AXIS: step})

    def finish(self, outcome: str) -> None:
        self._run.summary["outcome"] = outcome
        self._run.finish(exit_code=int(outcome in ("failed", "killed")))
        wandb.teardown()
