"""Sparse tensors keep their layout, and their entries in the order that they had."""

import pytest
import torch

from determined_lite import errors
from tests.state.support import bits, resume, save

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

LAYOUTS = {
    "coo": lambda dense: dense.to_sparse(),
    "uncoalesced": lambda dense: torch.sparse_coo_tensor(
        [[1, 0, 1]], dense[:3], dense.shape, check_invariants=True
    ),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 3)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 3)),
}


def described(tensor):
    is_coalesced = tensor.is_sparse and tensor.is_coalesced()
    return tensor.layout, tensor._nnz(), is_coalesced, bits(tensor.to_dense())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sparse_tensor_is_restored_alone_in_a_container_and_in_a_module(tmp_path, layout):
    def build(dense):
        module = torch.nn.Module()
        module.register_buffer("graph", LAYOUTS[layout](dense))
        return {"alone": LAYOUTS[layout](dense), "list": [LAYOUTS[layout](dense)] * 2, "module": module}

    saved, loaded = build(torch.arange(24.0).view(4, 6).triu(1)), build(torch.eye(4, 6))
    held, loaded["list"][1] = loaded["list"][0], None
    save(tmp_path, saved)
    resume(tmp_path, loaded)
    for tensor in (loaded["alone"], held, loaded["list"][1], loaded["module"].graph):
        assert described(tensor) == described(saved["alone"])


def test_another_layout_replaces_a_start_value_and_is_refused_for_an_entry(tmp_path):
    saved = torch.eye(2).to_sparse()
    save(tmp_path, {"alone": saved, "list": [saved, torch.eye(2)]})
    values = [torch.zeros(2, 2), torch.zeros(2, 2).to_sparse()]
    with pytest.raises(errors.StateMismatch, match=r"has the layout torch\.strided.*torch\.sparse_coo"):
        resume(tmp_path, {"alone": torch.zeros(2, 2), "list": values})
    resume(tmp_path, {"alone": None, "list": values})
    assert described(values[0]) == described(saved) and bits(values[1]) == bits(torch.eye(2))


def test_sparse_momentum_continues_exactly(tmp_path):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Embedding(5, 3, sparse=True)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)}

    def train(state, batches):
        for batch in batches:
            state["model"](torch.tensor(batch)).square().sum().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()

    saved, loaded = build(), build()
    train(saved, [[1, 3, 1], [3, 0]])
    save(tmp_path, saved)
    resume(tmp_path, loaded)
    for state in (saved, loaded):
        train(state, [[1, 4], [2]])
    assert bits(loaded["model"]) == bits(saved["model"])
