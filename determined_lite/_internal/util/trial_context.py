"""The type that older Trial classes give their context."""

from typing import Any, Protocol


class TrialContext(Protocol):
    """What every Trial's context has. Use it in annotations."""

    def get_hparam(self, name: str) -> Any: ...

    def get_hparams(self) -> dict[str, Any]: ...

    def get_data_config(self) -> dict[str, Any]: ...

    def get_experiment_config(self) -> dict[str, Any]: ...
