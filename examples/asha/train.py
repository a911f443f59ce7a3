"""One trial of a search over the demo model. From this folder: det-lite run experiment.yaml --workers 2"""

import pathlib
import sys

import torch

from determined_lite import core, data

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1]))
from char_transformer import CharTransformer, make_datasets, read_text, validate

DEFAULTS = {"lr": 3e-3, "steps": 270, "validate_every": 30, "model": {"width": 64, "dropout": 0.1}}


def main():
    training, held_out, alphabet = make_datasets(read_text())
    with core.init(hparams=DEFAULTS) as ctx:
        hparams, seed = ctx.hparams, ctx.info.trial.trial_seed
        torch.manual_seed(seed)
        model = CharTransformer(alphabet, **hparams["model"])
        optimizer = torch.optim.AdamW(model.parameters(), lr=hparams["lr"])
        batches = data.ResumableLoader(training, batch_size=16, seed=seed)
        state = {"model": model, "optimizer": optimizer, "data": batches}

        for step in range(ctx.checkpoint.resume(state) + 1, hparams["steps"] + 1):
            loss = model(*next(batches))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ctx.train.report_training_metrics(step, {"loss": loss})

            validates = step % hparams["validate_every"] == 0 or step == hparams["steps"]
            if validates:
                ctx.train.report_validation_metrics(step, {"loss": validate(model, held_out)})
            stop = ctx.preempt.should_preempt()  # also true once the search has ended this trial
            if validates or stop:
                ctx.checkpoint.save(state, step)
            if stop:
                break


if __name__ == "__main__":
    main()
