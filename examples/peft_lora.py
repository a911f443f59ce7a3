"""LoRA with PEFT. Stop it anywhere, run it again, and it ends with the same weights.

    python examples/peft_lora.py             # with the Transformers Trainer
    python examples/peft_lora.py --own-loop

Adapters teach a tiny GPT-2 to continue arithmetic sequences. Checkpoints hold only the adapters' weights,
and nothing is downloaded.
"""

import argparse
import hashlib
import sys

import peft
import torch
import transformers

from determined_lite import core, data
from determined_lite.integrations.transformers import DetCallback

VOCABULARY, LENGTH = 32, 8


def sequences(count: int) -> list[dict[str, torch.Tensor]]:
    first, stride = torch.randint(VOCABULARY, (2, count, 1), generator=torch.Generator().manual_seed(1))
    rows = (first + stride * torch.arange(LENGTH)) % VOCABULARY
    return [{"input_ids": row, "labels": row} for row in rows]


def build(rank: int) -> peft.PeftModel:
    # The seed gives every start the same base model, as from_pretrained() would.
    transformers.set_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    lora = peft.LoraConfig(
        r=rank, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(base, lora)


def with_trainer(model: peft.PeftModel, options: argparse.Namespace) -> None:
    arguments = transformers.TrainingArguments(
        output_dir="trainer-output",
        max_steps=options.steps,
        learning_rate=options.lr,
        per_device_train_batch_size=16,
        logging_steps=1,
        save_steps=options.save_every,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    callback = DetCallback(keep=core.Keep(latest=2))
    transformers.Trainer(model, arguments, train_dataset=sequences(512), callbacks=[callback]).train()


def with_own_loop(model: peft.PeftModel, options: argparse.Namespace) -> None:
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(adapters.values(), lr=options.lr)
    batches = data.ResumableLoader(sequences(512), batch_size=16)
    state = {"adapters": adapters, "optimizer": optimizer, "data": batches}
    model.train()
    with core.init(hparams=options, keep=core.Keep(latest=2)) as ctx:
        for step in range(ctx.checkpoint.resume(state) + 1, options.steps + 1):
            loss = model(**next(batches)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ctx.train.report_training_metrics(step, {"loss": loss})
            stop = ctx.preempt.should_preempt()
            if stop or step == options.steps or step % options.save_every == 0:
                ctx.checkpoint.save(state, step)
            if stop:
                sys.exit()


def main() -> None:
    parser = argparse.ArgumentParser(description="LoRA training that survives preemption.")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--own-loop", action="store_true")
    options = parser.parse_args()
    model = build(options.rank)
    (with_own_loop if options.own_loop else with_trainer)(model, options)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    print(f"final weights: {hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
