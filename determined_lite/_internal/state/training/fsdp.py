"""The gradients that FSDP2 holds outside the parameters while it accumulates without reducing them."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from determined_lite._internal.state import kinds, shards
from determined_lite._internal.state.training import wrappers


def unreduced_gradients(root: Any) -> dict[str, Any]:
    found = {}
    for name, group in _groups(root):
        if group._partial_reduce_output is not None:  # Reduced among the shards, and not yet the replicas.
            found[name] = group._partial_reduce_output
        for place, parameter in enumerate(group.fsdp_params):
            gradient = parameter.unsharded_accumulated_grad
            if gradient is None and hasattr(parameter, "_unsharded_param"):
                gradient = parameter._unsharded_param.grad
            if gradient is not None:
                found[f"{name}.{place}"] = shards.local(gradient)
    return found


def restore(root: Any, saved: Mapping[str, Any]) -> None:
    for name, group in _groups(root):
        if name in saved:
            group._partial_reduce_output = saved[name]
        for place, parameter in enumerate(group.fsdp_params):
            if (gradient := saved.get(f"{name}.{place}")) is not None:
                parameter.unsharded_accumulated_grad = _like_parameter(gradient, parameter)


def _like_parameter(gradient: Any, parameter: Any) -> Any:
    """With tensor parallelism, an unsharded parameter is still a DTensor."""
    spec = getattr(parameter, "_unsharded_dtensor_spec", None) or getattr(parameter, "_tp_spec", None)
    if spec is None:
        return gradient
    return type(parameter.sharded_param).from_local(
        gradient, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride
    )


def _groups(root: Any) -> Iterator[tuple[str, Any]]:
    if "torch.distributed.fsdp" not in sys.modules:
        return
    for module, prefix, _ in wrappers.submodules(root):
        if kinds.is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            state = module._get_fsdp_state()
            # Before torch had several groups for a module, it had one or none.
            groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
            yield from ((f"{prefix}{number}", group) for number, group in enumerate(groups))
