"""The calls to the Comet library. Only a `ClientProcess` imports this."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import comet_ml

from determined_lite._internal.hooks import client_process

if TYPE_CHECKING:
    from determined_lite._internal.hooks.sidecar import Sidecar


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
        # Automatic logging is off, because it would describe this process and not the trainer.
        settings = comet_ml.ExperimentConfig(
            name=name,
            offline_directory=str(folder / client_process.OUTPUT),
            log_code=False,
            log_graph=False,
            parse_args=False,
            auto_output_logging=False,  # type: ignore[arg-type]
            log_git_metadata=False,  # It would send the remote's URL with any token in it.
            log_git_patch=False,
            display_summary_level=0,
        )
        self._experiment = comet_ml.start(
            experiment_key=id,
            workspace=owner,
            project_name=project,
            mode="get_or_create",
            online=not self._sidecar.offline,
            experiment_config=settings,
        )
        if not self._sidecar.offline:
            if not self._experiment.alive:  # Comet only logs this, and then discards everything
                raise ConnectionError("Comet's server cannot be reached, or refused the API key")
            (folder / client_process.ONLINE).touch()
            self._sidecar.reply(url=self._experiment.url)
        self._experiment.log_parameters(dict(_flattened(config)))
        self.configure({"command": " ".join(arguments)})

    def configure(self, config: dict[str, Any]) -> None:
        self._experiment.log_others(config)

    def log(self, step: int, values: dict[str, Any]) -> None:
        for name, value in _flattened(values):
            if value is not None:
                self._experiment.log_metric(name, value, step=step)

    def finish(self, outcome: str) -> None:
        self.configure({"outcome": outcome})
        self._experiment.end()


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
