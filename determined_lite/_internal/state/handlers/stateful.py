"""Any other object with `state_dict` and `load_state_dict`."""

from typing import Any

from determined_lite import errors
from determined_lite._internal.state import arrays, kinds, tree
from determined_lite._internal.state.handlers.restore import Restore, load_into
from determined_lite._internal.state.saved import TensorLoad
from determined_lite._internal.state.training import left_out


class StatefulRestore(Restore):
    def _plan(self) -> list[TensorLoad]:
        if check := getattr(self.target, "check_state_dict", None):
            try:
                check(self.saved.preview)
            except errors.StateMismatch as error:
                raise errors.StateMismatch(f"{tree.show((self.saved.name,))}: {error}") from None
        live = current_value(self.target) if self.saved.tensors else None
        likes = [tree.find(live, tensor.path) for tensor in self.saved.tensors]
        for tensor, like in zip(self.saved.tensors, likes, strict=True):
            if arrays.has_elements(like):
                self._check_tensor(like, tensor, dtype=False)
        if self._exact:
            self._other_loads = self._extra_loads(None for _ in self.saved.extra.tensors)
        return self._copies(likes)

    def apply(self) -> None:
        super().apply()
        if self._exact and self.saved.extra.preview:
            left_out.restore_owner(self.target, load_into(self.saved.extra, self._other_loads))


def current_value(target: Any) -> Any:
    """The value to compare a saved one with. Some objects have none before they are first used."""
    if not kinds.is_stateful(target):
        return target
    try:
        return target.state_dict()
    except Exception:
        return None
