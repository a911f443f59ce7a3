"""A small Transformers job. Its argument is JSON."""

import contextlib
import hashlib
import json
import sys

import torch
import transformers

from determined_lite.integrations.transformers import DetCallback

settings = json.loads(sys.argv[1])
transformers.set_seed(0)
sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (24, 4))]
arguments = {
    "output_dir": "scratch",
    "num_train_epochs": 3,
    "learning_rate": 0.02,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "eval_strategy": "epoch",
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
    **settings.get("arguments", {}),
}
callback = DetCallback(**{"run": "job", **settings.get("callback", {})})
way = settings.get("way", "callbacks")
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(**arguments),
    train_dataset=rows[: settings.get("length")],
    eval_dataset={"a": rows[:4], "b": rows[4:8]} if settings.get("two_evaluations") else rows[:8],
    callbacks=[callback] if way == "callbacks" else [],
)
if settings.get("shows_samples"):
    model.register_forward_pre_hook(
        lambda _, __, batch: print("samples:", batch["input_ids"].tolist()), with_kwargs=True
    )
if patience := settings.get("patience"):
    trainer.add_callback(transformers.EarlyStoppingCallback(patience, 99))
if order := settings.get("order"):
    trainer.optimizer = torch.optim.Adam(list(model.parameters())[::order], 0.02)
if settings.get("evaluate"):
    trainer.evaluate(rows[8:12], metric_key_prefix="baseline")
if way == "attach":
    callback.attach(trainer)
elif way == "add_callback":
    trainer.add_callback(callback)
with contextlib.suppress(SystemExit) if settings.get("goes_on") else contextlib.nullcontext():
    trainer.train(**settings.get("train", {}))
if settings.get("evaluate"):
    trainer.evaluate(rows[8:12])
    trainer.predict(rows[8:12])
values = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
if trainer.is_world_process_zero():
    print(f"final weights: {hashlib.sha256(values).hexdigest()} at step {trainer.state.global_step}")
