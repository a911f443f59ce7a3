"""A small character-level transformer. Stop it in any way, run it again, and it continues exactly.

python examples/char_transformer.py [TEXT_FILE] [--steps N] [--lr RATE]
"""

import argparse
import math
import pathlib
import sys

import torch
from torch import nn

from determined_lite import core, data

CONTEXT = 32


def read_text(path=None):
    if path is not None:
        return pathlib.Path(path).read_text(encoding="utf-8", errors="replace")
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


class Windows(torch.utils.data.Dataset):
    """Each window of the text, with the character that follows each of its places."""

    def __init__(self, codes):
        self.codes = codes

    def __len__(self):
        return (len(self.codes) - 1) // CONTEXT

    def __getitem__(self, index):
        window = self.codes[index * CONTEXT : (index + 1) * CONTEXT + 1]
        return window[:-1], window[1:]


def make_datasets(text):
    """Training windows, held-out windows, and the size of the alphabet."""
    if len(text) < 20 * CONTEXT:
        sys.exit(f"The text has {len(text)} characters; give one with at least {20 * CONTEXT}.")
    alphabet = {character: code for code, character in enumerate(sorted(set(text)))}
    codes = torch.tensor([alphabet[character] for character in text])
    held_out = min(len(codes) // 10, 128 * CONTEXT)
    return Windows(codes[held_out:]), Windows(codes[:held_out]), len(alphabet)


class CharTransformer(nn.Module):
    def __init__(self, alphabet, width=64, layers=2, dropout=0.1):
        super().__init__()
        self.characters = nn.Embedding(alphabet, width)
        self.places = nn.Parameter(torch.randn(CONTEXT, width) * 0.1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, alphabet))

    def forward(self, inputs, targets):
        """The mean loss of predicting each next character."""
        hidden = self.characters(inputs) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, src_mask=mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


@torch.no_grad()
def validate(model, windows):
    model.eval()
    loss = model(*torch.utils.data.default_collate([windows[index] for index in range(len(windows))]))
    model.train()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="a text file; by default, the prose of Python's help()")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=3e-3)
    arguments = parser.parse_args()
    training, held_out, alphabet = make_datasets(read_text(arguments.text))

    keep = core.Keep(latest=2, best=1, metric="loss")
    with core.init(hparams={"lr": arguments.lr, "steps": arguments.steps}, keep=keep) as ctx:
        total = ctx.hparams["steps"]
        torch.manual_seed(0)
        model = CharTransformer(alphabet)
        optimizer = torch.optim.AdamW(model.parameters(), lr=ctx.hparams["lr"])
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: (1 + math.cos(math.pi * step / total)) / 2
        )
        batches = data.ResumableLoader(training, batch_size=16, seed=0)
        state = {"model": model, "optimizer": optimizer, "schedule": schedule, "data": batches}

        for step in range(ctx.checkpoint.resume(state) + 1, total + 1):
            loss = model(*next(batches))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            ctx.train.report_training_metrics(step, {"loss": loss})
            ctx.train.report_progress(step / total)
            if step % 20 == 0:
                print(f"step {step}: loss {loss.item():.3f}", flush=True)

            stop = ctx.preempt.should_preempt()
            if step % 50 == 0 or step == total:
                ctx.train.report_validation_metrics(step, {"loss": validate(model, held_out)})
            if stop or step % 50 == 0 or step == total:
                ctx.checkpoint.save(state, step)
            if stop:
                sys.exit()


if __name__ == "__main__":
    main()
