"""Trains a small GPT-2 with FSDP2 on two ranks. With "check", it takes the results out in one process."""

import sys

import safetensors.torch
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import determined_lite
from determined_lite import core
from tests.cli.support import det_lite

CONFIG = transformers.GPT2Config(vocab_size=37, n_positions=8, n_embd=12, n_layer=2, n_head=2)
TOKENS = torch.arange(8)[None]
CUBE = torch.arange(60, dtype=torch.bfloat16).view(3, 5, 4)


def train():
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model, head = transformers.GPT2LMHeadModel(CONFIG), torch.nn.Linear(3, 3)
    for module in (*model.transformer.h, model):
        fully_shard(module)
    mesh = model.lm_head.weight.device_mesh
    state = {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "head": head,
        "zero": ZeroRedundancyOptimizer(head.parameters(), torch.optim.Adam),
        "cubes": {axis: distribute_tensor(CUBE, mesh, [Shard(axis)]) for axis in range(3)},
        f"only {torch.distributed.get_rank()}": {"value": torch.ones(1)},
    }
    with core.init(run="lm") as ctx:
        (model(TOKENS, labels=TOKENS).loss + head(torch.ones(3)).sum()).backward()
        state["optimizer"].step(), state["zero"].step()
        ctx.checkpoint.save(state, 7)
    whole = {key: value.full_tensor() for key, value in model.state_dict().items()}
    moments = [state["optimizer"].state[it]["exp_avg"].full_tensor() for it in model.parameters()]
    if torch.distributed.get_rank() == 0:
        torch.save((whole, moments), "expected.pt")
    torch.distributed.destroy_process_group()


def check():
    weights, moments = torch.load("expected.pt")
    exactly = {"rtol": 0, "atol": 0}
    model, head, other = transformers.GPT2LMHeadModel(CONFIG).eval(), torch.nn.Linear(3, 3), {}
    optimizer, plain = torch.optim.AdamW(model.parameters()), torch.optim.Adam(head.parameters())
    state = {"model": model, "optimizer": optimizer, "head": head, "zero": plain, "only 1": other}
    assert determined_lite.load("lm@latest", state) == 7
    torch.testing.assert_close(dict(model.state_dict()), weights, **exactly)
    torch.testing.assert_close(
        [optimizer.state[it]["exp_avg"] for it in model.parameters()], moments, **exactly
    )
    assert (len(plain.state), other) == (2, {"value": 1})

    det_lite("checkpoints", "export", "lm@7", "out", "--entry", "model")
    torch.testing.assert_close(safetensors.torch.load_file("out/model.safetensors"), weights, **exactly)
    CONFIG.save_pretrained("out")
    opened, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()), report
    assert opened.lm_head.weight is opened.transformer.wte.weight
    torch.testing.assert_close(opened(TOKENS).logits, model(TOKENS).logits)

    det_lite("checkpoints", "export", "lm@7", "cubes", "--entry", "cubes")
    cubes = safetensors.torch.load_file("cubes/model.safetensors")
    torch.testing.assert_close(cubes, dict.fromkeys("012", CUBE), **exactly)


if __name__ == "__main__":
    check() if "check" in sys.argv else train()
