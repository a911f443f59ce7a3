"""Train the trial, alone or under torchrun. After a stop, the same command continues."""

from model_def import SpiralTrial

from determined_lite import pytorch

if __name__ == "__main__":
    with pytorch.init(hparams={"global_batch_size": 64, "lr": 0.01, "dropout": 0.1}) as context:
        trainer = pytorch.Trainer(SpiralTrial(context), context)
        trainer.fit(max_length=pytorch.Epoch(9), validation_period=pytorch.Epoch(1))
