"""One trial for both packages. Its hparams choose the features, and it notes every call that it gets."""

import os
import random
import signal

import numpy
import torch

from determined_lite import pytorch

StepMode = pytorch.LRScheduler.StepMode


class Noisy(torch.utils.data.Dataset):
    """Draws from every global generator, and from one that it makes on first use."""

    def __init__(self, length):
        self.inputs = torch.linspace(-1, 1, length * 3).reshape(3, length).T
        self.own = None

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.own = self.own or numpy.random.default_rng(5)
        noise = random.random() + numpy.random.normal() + self.own.random() + torch.rand(())
        return {"x": self.inputs[index] + noise / 20, "y": self.inputs[index].sum().reshape(1)}


class Restless(torch.utils.data.Sampler):
    """Keeps its order from pass to pass, draws in the middle of one, and depends on a callback."""

    def __init__(self, length):
        self.order, self.epoch = list(range(length)), 0

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        numpy.random.shuffle(self.order)
        for start in range(0, len(self.order), 7):
            chunk = self.order[start : start + 7]
            yield from ((chunk[place] + self.epoch) % len(self) for place in torch.randperm(len(chunk)))


class Largest(pytorch.MetricReducer):
    def reset(self):
        self.seen = torch.zeros(0)

    def per_slot_reduce(self):
        return float(self.seen.max())

    def cross_slot_reduce(self, per_slot_metrics):
        return {"largest": max(per_slot_metrics)}


class Recorder(pytorch.PyTorchCallback):
    def __init__(self, trial):
        self.trial, self.note, self.epochs = trial, trial.note, 0

    def on_trial_startup(self, first_batch_idx, checkpoint_uuid):
        self.note("startup", first_batch_idx, checkpoint_uuid is not None)

    def on_checkpoint_load_start(self, checkpoint):
        self.note("load_start", checkpoint["added"], "callbacks" in checkpoint)

    def load_state_dict(self, state_dict):
        self.epochs = state_dict["epochs"]

    def on_training_start(self):
        self.note("training_start", random.random() < 2)

    def on_training_epoch_start(self, epoch_idx):
        self.note("epoch_start", epoch_idx)
        self.trial.sampler.epoch = epoch_idx

    def on_training_epoch_end(self, epoch_idx):
        self.epochs += 1
        self.note("epoch_end", epoch_idx, self.epochs)

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        self.note("workload_end", plain(avg_metrics), [*map(plain, batch_metrics)])

    def on_validation_start(self):
        self.note("validation_start")

    def on_validation_epoch_start(self):
        self.note("validation_epoch_start")

    def on_validation_epoch_end(self, outputs):
        self.note("validation_epoch_end", [*map(plain, outputs)])

    def on_validation_end(self, metrics):
        self.note("validation_end", plain(metrics))
        self.trial.plateau.step(float(metrics["loss"]))

    def state_dict(self):
        return {"epochs": self.epochs}

    def on_checkpoint_save_start(self, checkpoint):
        self.note("save_start", sorted(checkpoint), sorted(checkpoint["rng_state"]))
        checkpoint["added"] = "by the callback"

    def on_checkpoint_write_end(self, checkpoint_dir):
        self.note("write_end")
        with open(os.path.join(checkpoint_dir, "notes.txt"), "w") as file:
            file.write(f"{self.epochs} epochs")

    def on_checkpoint_upload_end(self, uuid):
        self.note("upload_end")
        self.trial.saved.append(uuid)

    def on_trial_shutdown(self):
        self.note("shutdown")


def plain(metrics):
    return {name: numpy.asarray(value).tolist() for name, value in metrics.items()}


class Base(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context, self.hparams, self.events, self.saved = context, context.get_hparams(), [], []
        self.signal_at = os.environ.get("SIGNAL_AT", "-1:SIGTERM")
        self.scaler = None
        if self.hparams.get("amp") == "manual":
            self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", 2.0**19, growth_interval=3))
        elif self.hparams.get("amp") == "automatic":
            context.experimental.use_amp()
        layers = torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        self.model = context.wrap_model(torch.nn.Sequential(*layers))
        optimizer = torch.optim.Adam(self.model.parameters(), self.hparams.get("lr", 0.01))
        self.optimizer = context.wrap_optimizer(optimizer)
        schedulers = torch.optim.lr_scheduler
        for mode, frequency in self.hparams.get(
            "schedules", [("BATCH", 3), ("EPOCH", 1), ("OPTIMIZER_STEP", 2)]
        ):
            decay = schedulers.ExponentialLR(optimizer, 0.95)
            context.wrap_lr_scheduler(decay, StepMode[f"STEP_EVERY_{mode}"], frequency)
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.5)
        self.plateau = context.wrap_lr_scheduler(plateau, StepMode.MANUAL_STEP)
        self.order = context.wrap_reducer(lambda values: sum(n * it for n, it in enumerate(values)), "order")
        self.largest = context.wrap_reducer(Largest(), for_validation=False)
        self.sampler, self.own = Restless(18), torch.Generator().manual_seed(3)
        if self.hparams.get("data") in ("torch", "iterable"):
            context.experimental.disable_dataset_reproducibility_checks()

    def note(self, *event):
        self.events.append(event)

    def build_callbacks(self):
        return {"recorder": Recorder(self)}

    def build_training_data_loader(self):
        size, workers = self.context.get_per_slot_batch_size(), self.hparams.get("workers", 0)
        dataset, ranks = Noisy(18), self.context.distributed
        match self.hparams.get("data"):
            case "restless":
                return pytorch.DataLoader(dataset, size, sampler=self.sampler, num_workers=workers)
            case "generator":
                return pytorch.DataLoader(dataset, size, True, num_workers=workers, generator=self.own)
            case "torch":
                samplers = pytorch.samplers
                order = samplers.ReproducibleShuffleSampler(torch.utils.data.SequentialSampler(dataset), 1)
                order = samplers.DistributedSampler(samplers.RepeatSampler(order), ranks.size, ranks.rank)
                batches = torch.utils.data.BatchSampler(order, size, drop_last=False)
                batches = samplers.SkipBatchSampler(batches, self.context.get_initial_batch())
                return torch.utils.data.DataLoader(dataset, batch_sampler=batches, num_workers=workers)
            case "iterable":
                return torch.utils.data.DataLoader(Endless(dataset), size, num_workers=workers)
        return pytorch.DataLoader(dataset, size, shuffle=True, num_workers=workers)

    def build_validation_data_loader(self):
        if self.hparams.get("persistent"):
            return pytorch.DataLoader([*Noisy(10)], 4, num_workers=1, persistent_workers=True)
        return pytorch.DataLoader(Noisy(10), 4)

    def train_batch(self, batch, epoch_idx, batch_idx):
        context = self.context
        self.note("train", epoch_idx, batch_idx, context.is_epoch_start(), context.is_epoch_end())
        step, _, name = self.signal_at.partition(":")
        if batch_idx + 1 == int(step) and context.distributed.rank + 1 == context.distributed.size:
            os.kill(os.getpid(), signal.Signals[name])
        with torch.autocast("cpu", torch.float16, enabled=self.scaler is not None):
            output = self.model(batch["x"] + torch.rand(3, generator=self.own) / 20)
        loss = torch.nn.functional.mse_loss(output.float(), batch["y"])
        context.backward(self.scaler.scale(loss) if self.scaler else loss)
        clip = None if self.scaler else lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        context.step_optimizer(self.optimizer, clip, scaler=self.scaler)
        if self.scaler and context._should_communicate_and_update():
            self.scaler.update()
        self.order.update(loss.detach())
        self.largest.seen = torch.cat([self.largest.seen, output.flatten().float()])
        return {"loss": loss, "lr": self.optimizer.param_groups[0]["lr"]}


class Endless(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        while True:
            yield from (self.dataset[index] for index in torch.randperm(len(self.dataset)))


class Trial(Base):
    def evaluate_batch(self, batch, batch_idx):
        error = (self.model(batch["x"]) - batch["y"]).square()
        self.order.update(float(error[0]))
        return {"loss": error.mean(), "worst": error.max(), "count": len(error)}

    def evaluation_reducer(self):
        return {"loss": pytorch.Reducer.AVG, "worst": pytorch.Reducer.MAX, "count": pytorch.Reducer.SUM}


class WholeTrial(Base):
    def evaluate_full_dataset(self, data_loader):
        return {"loss": sum((self.model(it["x"]) - it["y"]).square().sum() for it in data_loader)}
