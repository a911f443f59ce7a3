"""Sparse torch tensors, which are stored as their values and their indices."""

from typing import Any

from determined_lite._internal.state import kinds

_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_INDICES = {
    "torch.sparse_coo": ("_indices",),
    "torch.sparse_csr": _BY_ROW,
    "torch.sparse_bsr": _BY_ROW,
    "torch.sparse_csc": _BY_COLUMN,
    "torch.sparse_bsc": _BY_COLUMN,
}


def is_sparse(value: Any) -> bool:
    return kinds.is_tensor(value) and str(value.layout) in _INDICES and not value.is_nested


def split(tensor: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """Return the values, the indices and a description. Coalescing would change how later sums round."""
    tensor = tensor.detach()
    layout = str(tensor.layout)
    indices = [getattr(tensor, name)() for name in _INDICES[layout]]
    description = {"layout": layout, "shape": list(tensor.shape)}
    if tensor.is_sparse:
        return tensor._values(), indices, description | {"coalesced": tensor.is_coalesced()}
    return tensor.values(), indices, description


def check(description: dict[str, Any]) -> None:
    if len(description["indices"]) != len(_INDICES[description["layout"]]):
        raise ValueError("a sparse tensor lacks its indices")


def join(values: Any, indices: list[Any], description: dict[str, Any]) -> Any:
    torch, shape = kinds.import_torch(), description["shape"]
    indices = [each.to(values.device, copy=True) for each in indices]
    if "coalesced" in description:
        return torch.sparse_coo_tensor(
            *indices, values, shape, is_coalesced=description["coalesced"], check_invariants=True
        )
    # torch's own check also demands sorted indices, which its matrix products do not always give.
    layout = getattr(torch, description["layout"].removeprefix("torch."))
    offsets, places = indices
    axis = int(_INDICES[description["layout"]] is _BY_ROW)
    is_blocked = layout in (torch.sparse_bsr, torch.sparse_bsc)
    limit = shape[places.dim() - 1 + axis] // (values.shape[places.dim() + axis] if is_blocked else 1)
    if ((offsets < 0) | (offsets > places.shape[-1])).any() or ((places < 0) | (places >= limit)).any():
        raise ValueError("the indices of a sparse tensor lie outside it")
    return torch.sparse_compressed_tensor(*indices, values, shape, layout=layout, check_invariants=False)


def make_room(target: Any, source: Any) -> None:
    """Prepare `target.copy_(source)`, which for a compressed layout needs as many values in both."""
    if is_sparse(target) and not target.is_sparse and target.layout == source.layout:
        target.resize_as_sparse_(source)
