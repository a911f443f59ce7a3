"""What a model's `state_dict()` leaves out, and so the trainers' own checkpoints do too."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from determined_lite._internal.state.training import buffers, comm_hooks, gradients
from determined_lite._internal.state.training.modes import Modes


class ModelState:
    """Make this before the trainer trains `model`, whose `parameters` are given by name."""

    def __init__(self, model: Any, parameters: Mapping[str, Any]) -> None:
        self._model, self._parameters = model, parameters
        self._modes = Modes(model, parameters, is_untrained=True)
        self._optimizers: Sequence[Any] = ()
        buffers.note_built(model)

    def follow_gradients(self, optimizers: Sequence[Any], stack: contextlib.ExitStack) -> None:
        """Where the script steps its optimizers itself, one may accumulate while another steps."""
        self._optimizers = optimizers
        for optimizer in optimizers:
            if "_optimizer_step_post_hooks" in vars(optimizer):
                stack.callback((marker := gradients.Marker()).close)
                stack.callback(optimizer.register_step_post_hook(marker.after_step).remove)

    def state_dict(self) -> dict[str, Any]:
        self._modes.note_step()  # The trainer manages the modes around a validation.
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        pending = {}
        for optimizer in self._optimizers:
            own = gradients.parameters_of(optimizer)
            for place, gradient in gradients.accumulated(optimizer).items():
                pending[names.get(id(own[place]))] = gradient.detach()
        return {
            "modes": self._modes.describe(self._parameters),
            "buffers": buffers.changed(self._model),
            "comm_hooks": comm_hooks.running_values(self._model),
            "gradients": pending,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "modes" in state:
            self._modes.restore(self._parameters, state["modes"])
        buffers.restore(self._model, state.get("buffers", {}))
        comm_hooks.restore(self._model, state.get("comm_hooks", {}))
        for name, gradient in state.get("gradients", {}).items():
            if (parameter := self._parameters.get(name)) is not None:
                parameter.grad = gradient.to(parameter.device)
