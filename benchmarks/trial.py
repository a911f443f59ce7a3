"""What the trial loop costs for each batch, beside Determined's Trainer: python -m benchmarks.trial

The model is tiny, so that the loop is most of the work. Each figure is the difference between a long and a
short run, which leaves out the start and the last save. CPU time includes the background threads.
"""

import contextlib
import importlib
import logging
import os
import statistics
import tempfile
import time
import warnings

import torch

ROUNDS = 9
SHORT, LONG = 100, 3100
BATCH_SIZE = 8
DATASET = torch.utils.data.TensorDataset(torch.randn(4096, 4))


class OwnSampler(torch.utils.data.RandomSampler):
    """The loop watches the random generators around each draw of a sampler that it does not know."""


def loader_arguments(own_sampler):
    return {"sampler": OwnSampler(DATASET)} if own_sampler else {"shuffle": True}


def fit(package, batches, tensorboard, own_sampler):
    pytorch = importlib.import_module(f"{package}.pytorch")

    class Trial(pytorch.PyTorchTrial):
        def __init__(self, context):
            self.context, self.model = context, context.wrap_model(torch.nn.Linear(4, 1))
            self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.01))

        def build_training_data_loader(self):
            return pytorch.DataLoader(DATASET, BATCH_SIZE, **loader_arguments(own_sampler))

        def build_validation_data_loader(self):
            return pytorch.DataLoader(DATASET, len(DATASET))

        def train_batch(self, batch, epoch_idx, batch_idx):
            loss = self.model(batch[0]).square().mean()
            self.context.backward(loss)
            self.context.step_optimizer(self.optimizer)
            return {"loss": loss}

        def evaluate_batch(self, batch, batch_idx):
            return {"loss": self.model(batch[0]).square().mean()}

    with pytorch.init(enable_tensorboard_logging=tensorboard) as context:
        pytorch.Trainer(Trial(context), context).fit(max_length=pytorch.Batch(batches))


def bare_loop(batches, own_sampler):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(DATASET, BATCH_SIZE, **loader_arguments(own_sampler))
    endless = (batch for _ in range(batches) for batch in loader)
    for _, batch in zip(range(batches), endless, strict=False):
        model(batch[0]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def seconds(loop, batches, tensorboard, own_sampler):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.environ["XDG_DATA_HOME"] = os.environ["DET_LITE_STORAGE"] = os.path.join(folder, "data")
        os.mkdir(working := os.path.join(folder, "work"))
        stack.callback(os.chdir, os.getcwd())
        os.chdir(working)  # Determined copies the working folder into each checkpoint.
        wall, cpu = time.perf_counter(), time.process_time()
        if loop == "bare":
            bare_loop(batches, own_sampler)
        else:
            fit(loop, batches, tensorboard, own_sampler)
        return time.perf_counter() - wall, time.process_time() - cpu


def microseconds_per_batch(loop, *settings):
    short, long = seconds(loop, SHORT, *settings), seconds(loop, LONG, *settings)
    return [(more - less) / (LONG - SHORT) * 1e6 for less, more in zip(short, long, strict=True)]


def compare(title, *settings):
    """The medians of alternating rounds, after one that warms all up."""
    loops = ("determined_lite", "determined", "bare")
    rounds = [[microseconds_per_batch(loop, *settings) for loop in loops] for _ in range(ROUNDS + 1)][1:]
    for place, clock in enumerate(("wall", "CPU")):
        ours, theirs, bare = (statistics.median(each[loop][place] for each in rounds) for loop in range(3))
        print(
            f"{title}, {clock} time of a batch: {ours:.0f} µs; Determined {theirs:.0f} µs; "
            f"ratio {ours / theirs:.2f}; a bare loop {bare:.0f} µs"
        )


def main():
    os.environ["DET_SEGMENT_ENABLED"] = "false"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.basicConfig(level=logging.ERROR)
    logging.getLogger("determined_lite").setLevel(logging.ERROR)
    compare("Defaults", True, False)
    compare("Without TensorBoard", False, False)
    compare("With a sampler of one's own", True, True)


if __name__ == "__main__":
    main()
