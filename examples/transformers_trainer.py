"""The Transformers Trainer with one callback. Stop it, run it again, and it ends with the same weights.

    python examples/transformers_trainer.py
    det-lite run --nproc-per-node 2 -- python examples/transformers_trainer.py

A tiny GPT-2 learns to continue arithmetic sequences. Nothing is downloaded.
"""

import argparse
import hashlib

import torch
import transformers

from determined_lite import core
from determined_lite.integrations.transformers import DetCallback

VOCABULARY, LENGTH = 32, 8


def sequences(count: int, seed: int) -> list[dict[str, torch.Tensor]]:
    first, stride = torch.randint(VOCABULARY, (2, count, 1), generator=torch.Generator().manual_seed(seed))
    rows = (first + stride * torch.arange(LENGTH)) % VOCABULARY
    return [{"input_ids": row, "labels": row} for row in rows]


def train(hparams: argparse.Namespace, scratch: str) -> None:
    transformers.set_seed(hparams.seed)
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    arguments = transformers.TrainingArguments(
        output_dir=scratch,
        max_steps=hparams.steps,
        learning_rate=hparams.lr,
        seed=hparams.seed,
        per_device_train_batch_size=16,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=25,
        save_steps=25,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=sequences(512, seed=1),
        eval_dataset=sequences(32, seed=2),
        callbacks=[DetCallback(hparams=hparams, keep=core.Keep(latest=2, best=1, metric="eval_loss"))],
    )
    trainer.train()
    if trainer.is_world_process_zero():
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        print(f"final weights: {hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Transformers training that survives preemption.")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--output-dir", default="trainer-output", help="Scratch space; resuming needs none of it."
    )
    hparams = parser.parse_args()
    train(hparams, vars(hparams).pop("output_dir"))


if __name__ == "__main__":
    main()
