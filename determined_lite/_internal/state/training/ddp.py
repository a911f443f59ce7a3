"""Gives a resumed `DistributedDataParallel` the gradient buckets that it had before.

DDP lays its buckets out anew after a process's first backward pass, in the order in which the gradients came.
With three or more ranks, a value's place in its bucket decides the order of the sum, and so its rounding.
A checkpoint therefore records that order, and a resumed process begins with the same layout.
"""

import contextlib
import functools
import gc
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from determined_lite._internal.state import kinds

_FEWEST_RANKS = 3
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
_HOOK_STATES = {"powerSGD_hook": "PowerSGDState", "post_localSGD_hook": "PostLocalSGDState"}
# The places of these arguments of `torch.distributed.Reducer`.
_PARAMETERS, _BUCKETS, _LIMITS, _SPARSE, _CAP, _FIRST_CAP, _CAPS = 0, 1, 2, 4, 5, 9, 12

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
# Orders for models that the script has not wrapped yet, each with the parameter that identifies it.
_waiting: list[tuple[weakref.ref[Any], list[int]]] = []


def describe(parameters: Mapping[str, Any]) -> dict[str, list[int]]:
    """JSON to store: each DDP's order of gradients, under the name of one of its `parameters`."""
    found = {}
    for wrapper in _find_wrappers():
        first = _first_parameter(wrapper.module)
        name = next((name for name, parameter in parameters.items() if parameter is first), None)
        has_few_ranks = sys.modules["torch.distributed"].get_world_size() < _FEWEST_RANKS
        if has_few_ranks and not _hook_states(wrapper):  # A hook keeps its values by bucket.
            continue
        if name is not None and (order := _order(wrapper)) is not None:
            found[name] = order
    return found


def restore(parameters: Mapping[str, Any], saved: Mapping[str, list[int]]) -> None:
    """Call this between two steps. All ranks of a DDP must pass the `saved` of the same rank."""
    wrappers = _find_wrappers()
    for name, order in saved.items():
        if (parameter := parameters.get(name)) is None:
            continue
        own = [wrapper for wrapper in wrappers if _first_parameter(wrapper.module) is parameter]
        for wrapper in own:
            if order:
                _replace_reducer(wrapper, order)
            else:
                _learn_order(wrapper)
        if not own:
            _waiting.append((weakref.ref(parameter), order))


def first_rank(parameter: Any) -> int:
    """The rank whose order a DDP follows, given the parameter that `describe` named it by."""
    for wrapper in _find_wrappers():
        if _first_parameter(wrapper.module) is parameter:
            return int(sys.modules["torch.distributed"].get_global_rank(wrapper.process_group, 0))
    return 0


def hook_states() -> list[tuple[Any, Any]]:
    """The state of each of torch's communication hooks that has one, with its DDP's first parameter."""
    found = _find_wrappers() if _HOOKS in sys.modules else []
    return [(_first_parameter(each.module), state) for each in found for state in _hook_states(each)]


def _hook_states(wrapper: Any) -> list[Any]:
    return [
        state
        for _, state in wrapper._comm_hooks
        if any(kinds.is_instance(state, f"{_HOOKS}.{module}", name) for module, name in _HOOK_STATES.items())
    ]


def _find_wrappers() -> list[Any]:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return []
    if distributed.get_world_size() < _FEWEST_RANKS and _HOOKS not in sys.modules:
        return []
    _follow_wrappers()
    return [wrapper for wrapper in _wrappers if "reducer" in vars(wrapper)]


@functools.cache
def _follow_wrappers() -> None:
    """Scripts often put `model.module` into the state, or wrap the model only after they have resumed."""
    torch = kinds.import_torch()
    kind = torch.nn.parallel.DistributedDataParallel
    _wrappers.update(each for each in gc.get_objects() if issubclass(type(each), kind))

    def on_registration(owner: Any, name: str, module: Any) -> None:
        if not isinstance(owner, kind) or name != "module":
            return
        _wrappers.add(owner)
        first = _first_parameter(module)
        if orders := [order for parameter, order in _waiting if parameter() is first]:
            _waiting[:] = [item for item in _waiting if item[0]() is not first]

            def build_reducer(*arguments: Any, **named: Any) -> None:
                del owner._ddp_init_helper
                with _laid_out(owner, orders[-1]):
                    owner._ddp_init_helper(*arguments, **named)
                if not orders[-1]:
                    _learn_order(owner)

            owner._ddp_init_helper = build_reducer

    torch.nn.modules.module.register_module_module_registration_hook(on_registration)


def _first_parameter(module: Any) -> Any:
    return next(module.parameters(), None)


def _is_rebuilt(wrapper: Any) -> bool:
    """Whether this DDP changes its layout at all."""
    keeps_layout = wrapper.find_unused_parameters and not wrapper.static_graph
    return not keeps_layout and not wrapper._use_python_reducer


def _order(wrapper: Any) -> list[int] | None:
    """Read the order from DDP's log, which takes no collective.

    A static graph shows its order only in its second step. After its first, the result is empty.
    """
    if not _is_rebuilt(wrapper):
        return None
    key = "rebuilt_per_bucket_param_indices"
    if key not in wrapper._get_ddp_logging_data():
        wrapper.logger.set_runtime_stats_and_log()  # The next forward pass would do this.
    logged = wrapper._get_ddp_logging_data()
    text = logged.get(key) or logged.get("prev_iteration_grad_ready_order_indices", "")
    if order := [int(index) for index in re.findall(r"\d+", text)] or _orders.get(wrapper):
        return _completed(order, logged["num_parameter_tensors"])
    has_stepped = wrapper in _orders or (
        wrapper.static_graph and wrapper._static_graph_delay_allreduce_enqueued
    )
    return [] if has_stepped else None


def _completed(order: list[int], count: int) -> list[int]:
    """In a static graph, a parameter is ready at its last use, and unused ones come at the end."""
    used = list(dict.fromkeys(reversed(order)))[::-1]
    return used + sorted(set(range(count)) - set(used))


def _learn_order(wrapper: Any) -> None:
    """Observe the next backward pass, and change the layout after it, as the saving process would have."""
    parameters, _ = wrapper._build_params_for_reducer()
    order = _orders[wrapper] = []

    def note(index: int, _: Any) -> None:
        order.append(index)

    hooks = [
        parameter.register_post_accumulate_grad_hook(functools.partial(note, index))
        for index, parameter in enumerate(parameters)
    ]

    def before_forward(*arguments: Any, **named: Any) -> Any:
        if order:
            del wrapper._pre_forward
            for hook in hooks:
                hook.remove()
            _replace_reducer(wrapper, _completed(order, len(parameters)))
        return type(wrapper)._pre_forward(wrapper, *arguments, **named)

    wrapper._pre_forward = before_forward


def _replace_reducer(wrapper: Any, order: list[int]) -> None:
    """Do as `DistributedDataParallel.__setstate__` does. DDP has no call that sets its buckets."""
    parameters, sparse = wrapper._build_params_for_reducer()
    logged = wrapper._get_ddp_logging_data()
    is_same = len(parameters) == len(order) == logged["num_parameter_tensors"]
    if not _is_rebuilt(wrapper) or not is_same or wrapper._has_rebuilt_buckets:
        return
    distributed = sys.modules["torch.distributed"]
    wrapper.reducer._remove_autograd_hooks()
    with _laid_out(wrapper, order):
        names = wrapper._build_debug_param_to_name_mapping(parameters)
        wrapper._ddp_init_helper(parameters, sparse, names, wrapper.static_graph)
    if wrapper.static_graph:
        wrapper._static_graph_delay_allreduce_enqueued = False
        wrapper.reducer._set_static_graph()
        wrapper.logger._set_static_graph()
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
    if not hooks and (builtin := logged.get("comm_hook", "").rpartition(".")[2]):
        wrapper._register_builtin_comm_hook(getattr(distributed.BuiltinCommHookType, builtin))


@contextlib.contextmanager
def _laid_out(wrapper: Any, order: list[int]) -> Iterator[None]:
    """Make the reducer that DDP builds in this block begin with the buckets that it would rebuild."""
    distributed: Any = sys.modules["torch.distributed"]
    reducer = distributed.Reducer

    def build(*given: Any) -> Any:
        arguments, parameters = list(given), given[_PARAMETERS]
        if sorted(order) == list(range(len(parameters))) and _is_rebuilt(wrapper):
            caps = (given[_CAPS] if len(given) > _CAPS else None) or [given[_FIRST_CAP], given[_CAP]]
            arguments[_BUCKETS], arguments[_LIMITS] = distributed._compute_bucket_assignment_by_size(
                [parameters[index] for index in order], caps, given[_SPARSE], order
            )
            _orders[wrapper] = order
        return reducer(*arguments)

    distributed.Reducer = build
    try:
        yield
    finally:
        distributed.Reducer = reducer
