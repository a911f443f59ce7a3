"""Interrupts a Transformers job at every step, and compares it with the plain Trainer.

The argument names a case.
"""

import contextlib
import logging
import os
import random
import shutil
import signal
import sys

import torch
import transformers

from determined_lite import core
from determined_lite.integrations.transformers import DetCallback

ROWS = [{"labels": row} for row in torch.randn(12, 4, generator=torch.Generator().manual_seed(0))]
SCORES = [3.0, 3.0, 2.0, 2.0, 2.5, 2.5, 2.6, 2.6, 1.9, 1.8]  # by step
TRAINERS = []  # Collecting a loader that has persistent workers takes seconds.


class Model(torch.nn.Sequential):
    def forward(self, labels):
        return {"loss": (super().forward(labels) - labels).square().mean()}


class Centring(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4), persistent=False)

    def forward(self, rows):
        self.centre = self.centre.lerp(rows.detach().mean(0), 0.5)
        return rows - self.centre


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.own = random.Random(0)

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {"labels": ROWS[index]["labels"] + self.own.random()}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Scoring(transformers.Trainer):
    def evaluation_loop(self, *arguments, **named):
        output = super().evaluation_loop(*arguments, **named)
        output.metrics["eval_score"] = SCORES[self.state.global_step]
        return output


class Crash(Exception):
    pass


class Interruption(transformers.TrainerCallback):
    def __init__(self, callback):
        self.callback = callback


class Preempt(Interruption):
    def on_step_begin(self, *_, **__):
        self.callback.context.preempt.should_preempt()  # Until then, a signal ends the script unsaved.
        os.kill(os.getpid(), signal.SIGTERM)


class CrashAfterSave(Interruption):
    def on_save(self, *_, **__):
        raise Crash


class StopInStep5(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 5


class FreezeInStep2(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            model[0].bias.requires_grad_(False)


def noisy(rows):
    labels = torch.stack([row["labels"] for row in rows])
    return {"labels": labels + torch.rand(labels.shape) + random.random()}


def early_stopping():
    return transformers.EarlyStoppingCallback(2)


SCORED = {"metric_for_best_model": "score", "greater_is_better": False, "eval_strategy": "epoch"}
BEST = {**SCORED, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
GREEDY = {"patience": 0, "factor": 0.5, "smooth": True, "window_size": 2}
SCHEDULE_SETTINGS = {
    "cosine_with_min_lr": {"min_lr": 0.01},
    "cosine_warmup_with_min_lr": {"min_lr": 0.01},
    "warmup_stable_decay": {"num_decay_steps": 2},
    "reduce_lr_on_plateau": {"patience": 0},
    "greedy": GREEDY,
}

PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "max_steps": 7}

CASES = {
    "EarlyStoppingCallback": {
        "callback": early_stopping,
        "arguments": {**BEST, "load_best_model_at_end": True, "eval_on_start": True},
    },
    "EarlyStoppingCallback, restored by the Trainer": {
        "callback": early_stopping,
        "arguments": {**BEST, "restore_callback_states_from_checkpoint": True},
    },
    "a script's own stop": {"callback": StopInStep5},
    "a crash before the epoch's evaluation": {
        "interruption": CrashAfterSave,
        "arguments": {**SCORED, **PLATEAU, "save_strategy": "steps", "save_steps": 1},
    },
    "a random collator": {"collator": noisy, "arguments": {"per_device_train_batch_size": 2, "max_steps": 8}},
    "a random collator and accumulation": {
        "collator": noisy,
        "arguments": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5},
    },
    "a random collator in a worker": {
        "collator": noisy,
        "arguments": {"dataloader_num_workers": 1, "per_device_train_batch_size": 3, "max_steps": 5},
    },
    "persistent workers": {"arguments": {**PERSISTENT, "eval_strategy": "epoch"}},
    "persistent workers that draw random numbers": {
        "collator": noisy,
        "arguments": {**PERSISTENT, "eval_strategy": "epoch"},
        "is_seeded_anew": True,
    },
    "a dataset's own generator": {"dataset": Noisy, "arguments": {"max_steps": 5}},
    "a changing buffer and a frozen weight": {
        "layer": Centring,
        "callback": FreezeInStep2,
        "arguments": {"max_steps": 5},
    },
    "a dataset with no length": {"dataset": Stream, "collator": noisy, "arguments": {"max_steps": 8}},
    "every scheduler": [
        {
            "arguments": {
                **BEST,
                "eval_steps": 1,
                "save_strategy": "no",
                "max_steps": 6,
                "warmup_steps": 2,
                "lr_scheduler_type": kind,
                "lr_scheduler_kwargs": SCHEDULE_SETTINGS.get(kind.value, {}),
            }
        }
        for kind in transformers.SchedulerType
    ],
}


def train(case, seed, *more):
    shutil.rmtree("scratch", ignore_errors=True)  # as on another machine
    torch.manual_seed(seed)
    model = Model(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2), case.get("layer", torch.nn.Identity)())
    arguments = {
        "learning_rate": 0.05,
        "per_device_train_batch_size": 4,
        "logging_steps": 2,
        "save_strategy": "no",
        **case.get("arguments", {}),
    }
    trainer = Scoring(
        model,
        transformers.TrainingArguments("scratch", use_cpu=True, disable_tqdm=True, report_to=[], **arguments),
        data_collator=case.get("collator"),
        train_dataset=case["dataset"]() if "dataset" in case else ROWS,
        eval_dataset=ROWS[:4],
        callbacks=[*more, *([case["callback"]()] if "callback" in case else [])],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    TRAINERS.append(trainer)
    trainer.train()
    names = ("loss", "eval_loss", "learning_rate")
    logged = [
        (row["step"], name, row[name]) for row in trainer.state.log_history for name in names if name in row
    ]
    return trainer.state.global_step, logged, [tensor.tolist() for tensor in model.state_dict().values()]


def check(case, name):
    plain = train(case, 0, *([DetCallback(run="whole")] if case.get("is_seeded_anew") else []))
    options = {"run": name, "keep": core.Keep(latest=1)}
    # Later starts have other seeds, so that nothing is right by chance.
    for start in range(2 * plain[0]):
        callback = DetCallback(**options)
        with contextlib.suppress(SystemExit, Crash):
            result = train(case, start, callback, case.get("interruption", Preempt)(callback))
            break
    assert start >= plain[0] - 1, start
    assert result == plain, (case, result, plain)
    again = train(case, 99, DetCallback(**options))
    assert again == plain, (case, again, plain)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    chosen = CASES[sys.argv[1]]
    for number, each in enumerate(chosen if isinstance(chosen, list) else [chosen]):
        check(each, f"job-{number}")
    print("the results are equal")
