"""A Transformers job in the manner of Determined's projects. Its argument is JSON."""

import hashlib
import json
import os
import sys

import pytest
import torch
import transformers

import determined_lite as det
from determined_lite.transformers import DetCallback

transformers.set_seed(0)
sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (24, 4))]
quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
args = transformers.TrainingArguments(
    "scratch", max_steps=9, per_device_train_batch_size=4, logging_steps=1, **quiet, **json.loads(sys.argv[1])
)

with det.core.init(run="job") as core_context:
    callback = DetCallback(core_context, args, filter_metrics=["loss"], user_data={"task": "test"})
    if os.path.isdir(args.output_dir) and not args.overwrite_output_dir:
        raise ValueError("The output folder is in use.")
    given = [callback] if args.load_best_model_at_end else []  # The tests cover both ways to add it.
    trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:8], callbacks=given)
    if not given:
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.evaluate()
    other = transformers.Trainer(model, args, eval_dataset=rows)
    other.add_callback(callback=transformers.EarlyStoppingCallback)
    assert "train" not in vars(other) and other.pop_callback(transformers.EarlyStoppingCallback)
    with pytest.raises(ValueError, match="already belongs to a trainer"):
        other.add_callback(callback)
values = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
if trainer.is_world_process_zero():
    print(f"final weights: {hashlib.sha256(values).hexdigest()} at step {trainer.state.global_step}")
