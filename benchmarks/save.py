"""checkpoint.save and resume, beside Determined with torch.save and torch's DCP async_save.

    python -m benchmarks.save [--state NAME] [--measure times|blocked|training|memory] [--folder DIR]

times     the loop's wait, the time until the checkpoint is durable, and loading it into the model
blocked   only the loop's wait, without the peers
training  how much longer a fixed number of training steps takes with one save at their start
memory    two saves and one load each, with the peak of the memory that they add (Linux)

Every load is from the page cache. Determined does not fsync, so the benchmark does that for it.
It needs determined, psutil and safetensors.
"""

import argparse
import contextlib
import ctypes
import logging
import os
import pathlib
import shutil
import statistics
import tempfile
import threading
import time
import warnings

os.environ.update(DET_SEGMENT_ENABLED="false", AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

import determined
import psutil
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from determined_lite import core

# The number of float32 tensors, the elements in each, and the share of them that is frozen.
STATES = {
    "large": (256, 1 << 20, 0),
    "frozen": (256, 1 << 20, 0.95),
    "small": (10_000, 1 << 10, 0),
    "huge": (1280, 1 << 20, 0),
}


class Weights(torch.nn.Module):
    def __init__(self, count, elements, frozen):
        super().__init__()
        source = torch.rand(elements)
        for number in range(count):
            weight = torch.nn.Parameter(source + number, requires_grad=number >= frozen * count)
            self.register_parameter(f"weight{number}", weight)


class Contender(contextlib.ExitStack):
    """`save` returns when the loop may go on, and gives a function that waits for durability."""

    def __init__(self, model, folder):
        super().__init__()
        self.model, self.folder = model, folder
        self.optimizer = None  # of the training that a save interrupts
        folder.mkdir()

    def discard(self):
        shutil.rmtree(self.folder)
        self.folder.mkdir()


class Limits(Contender):
    name = "limit: copy, write + fsync, unverified safetensors"

    def __init__(self, model, folder):
        super().__init__(model, folder)
        self.copies = [torch.zeros_like(tensor) for tensor in model.parameters()]
        safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")

    def save(self):
        for copy, tensor in zip(self.copies, self.model.state_dict().values(), strict=True):
            copy.copy_(tensor)
        return self.write

    def write(self):
        with (self.folder / "raw").open("wb") as file:
            for copy in self.copies:
                file.write(copy.numpy())
            file.flush()
            os.fsync(file.fileno())

    def discard(self):
        (self.folder / "raw").unlink()

    def load(self):
        self.model.load_state_dict(safetensors.torch.load_file(self.folder / "model.safetensors"))


class Determined(Contender):
    name = "Determined + torch.save"

    def __init__(self, model, folder):
        super().__init__(model, folder)
        self.context = self.enter_context(determined.core.init(checkpoint_storage=str(folder)))

    def save(self):
        with self.context.checkpoint.store_path({"steps_completed": 1}) as (path, self.uuid):
            torch.save(self.model.state_dict(), path / "model.pt")
        return lambda: sync(path / "model.pt")

    def load(self, mmap=False):
        with self.context.checkpoint.restore_path(self.uuid) as path:
            self.model.load_state_dict(torch.load(path / "model.pt", mmap=mmap))


class AsyncSave(Contender):
    name = "DCP async_save"

    def save(self):
        return dcp.async_save(self.model.state_dict(), checkpoint_id=self.folder, no_dist=True).result

    def load(self):
        dcp.load(self.model.state_dict(), checkpoint_id=self.folder, no_dist=True)


class Ours(Contender):
    name = "determined_lite"
    overlap = False

    def __init__(self, model, folder):
        super().__init__(model, folder)
        self.context = self.enter_context(core.init(run="benchmark", checkpoint_storage=folder))

    def save(self):
        # With the optimizer in the state, its step waits for an overlapped copy.
        state = {"model": self.model, "optimizer": self.optimizer}
        self.handle = self.context.checkpoint.save(state, 1, overlap=self.overlap)
        return self.handle.wait

    def load(self):
        assert self.context.checkpoint.resume({"model": self.model, "optimizer": self.optimizer}) == 1

    def discard(self):
        self.context.checkpoint.delete(self.handle.uuid)


class Overlapped(Ours):
    name = "determined_lite, overlap=True"
    overlap = True


def sync(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())


def timed(work):
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def fill_page_cache(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                while file.read(1 << 20):
                    pass


def measure_blocked(contender):
    blocked, wait = timed(contender.save)
    wait()
    return {"loop blocked (s)": blocked}


def measure_times(contender):
    blocked, wait = timed(contender.save)
    behind, _ = timed(wait)
    durable = behind if isinstance(contender, Limits) else blocked + behind
    fill_page_cache(contender.folder)
    found = {"loop blocked (s)": blocked, "until durable (s)": durable, "load (s)": timed(contender.load)[0]}
    if isinstance(contender, Determined):
        found["load, mmap=True (s)"] = timed(lambda: contender.load(mmap=True))[0]
    return found


class Training:
    """An MLP trained with Adam on all of torch's threads, for long enough to outlast any save."""

    def __init__(self, seconds, batches):
        self.batches = batches  # of one step
        layers = [layer for _ in range(4) for layer in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
        self.model = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0)
        self.inputs = torch.randn(256, 512)
        some = max(20 // batches, 2)
        self.run(some)
        self.steps = max(round(seconds / timed(lambda: self.run(some))[0] * some), 2)

    def run(self, steps):
        """Return the seconds of each `optimizer.step()`."""
        seconds = []
        for _ in range(steps):
            for _ in range(self.batches):
                self.model(self.inputs).square().mean().backward()
            seconds.append(timed(self.optimizer.step)[0])
            self.optimizer.zero_grad()
        return seconds

    def measure(self, contender):
        def with_a_save():
            blocked, wait = timed(contender.save)
            # Wait for durability on a thread, as the kernel's own writeback would run during training.
            waiting = threading.Thread(target=wait)
            waiting.start()
            first_step, *_ = self.run(self.steps)
            waiting.join()
            return blocked, first_step

        undisturbed, usual_steps = timed(lambda: self.run(self.steps // 2))
        seconds, (blocked, first_step) = timed(with_a_save)
        return {
            "loop blocked (s)": blocked,
            "next step waited (s)": first_step - statistics.median(usual_steps),
            "training time lost (s)": seconds - undisturbed * self.steps / (self.steps // 2),
        }


def measure_memory(contender):
    def own_memory():
        info = psutil.Process().memory_info()
        return info.rss - info.shared  # mapped files are page cache, which the kernel can reclaim

    @contextlib.contextmanager
    def peak(name):
        # Release freed memory, or this contender could reuse it without being counted.
        ctypes.CDLL(None).malloc_trim(0)
        before, samples, done = own_memory(), [], threading.Event()

        def sample():
            while not done.wait(0.01):
                samples.append(own_memory())

        sampler = threading.Thread(target=sample)
        sampler.start()
        yield
        done.set()
        sampler.join()
        found[name] = (max([*samples, own_memory()]) - before) / 2**30

    found = {}
    with peak("save peak (GiB)"):
        found["first loop blocked (s)"], wait = timed(contender.save)
        wait()
        contender.discard()
        os.sync()
        found["loop blocked (s)"], wait = timed(contender.save)
        found["until durable (s)"] = found["loop blocked (s)"] + timed(wait)[0]
    fill_page_cache(contender.folder)
    with peak("load peak (GiB)"):
        found["load (s)"] = timed(contender.load)[0]
    return found


def once(contender, measure):
    found = measure(contender)
    contender.discard()
    os.sync()
    return found


def print_medians(title, figures):
    print(title)
    for name, values in figures.items():
        print(f"    {name:24}{statistics.median(values):7.3f}  ({min(values):.3f} to {max(values):.3f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--state", choices=STATES, default="large")
    parser.add_argument("--measure", choices=["times", "blocked", "training", "memory"], default="times")
    parser.add_argument("--without", choices=["Determined", "AsyncSave"], help="leave out one peer")
    parser.add_argument("--batches", type=int, default=32, help="forward and backward passes in a step")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    count, elements, frozen = STATES[arguments.state]
    model = Weights(count, elements, frozen)
    kinds = {
        "times": [Limits, Determined, AsyncSave, Ours, Overlapped],
        "blocked": [Limits, Ours, Overlapped],
        "training": [Determined, AsyncSave, Ours, Overlapped],
        "memory": [Determined, AsyncSave, Ours],
    }[arguments.measure]
    kinds = [kind for kind in kinds if kind.__name__ != arguments.without]
    results = {kind.name: [] for kind in kinds}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as root, contextlib.ExitStack() as stack:
        if arguments.measure == "memory":
            for kind in kinds:
                with kind(model, pathlib.Path(root, kind.__name__)) as contender:
                    results[kind.name].append(once(contender, measure_memory))
        else:
            contenders = [
                stack.enter_context(kind(model, pathlib.Path(root, kind.__name__))) for kind in kinds
            ]
            measure = measure_blocked if arguments.measure == "blocked" else measure_times
            if arguments.measure == "training":
                training = Training(2.0, arguments.batches)
                measure = training.measure
                for contender in contenders:
                    contender.optimizer = training.optimizer
            for contender in contenders:
                once(contender, lambda contender: contender.save()())  # warms up
            for _ in range(arguments.rounds):
                for contender in contenders:
                    results[contender.name].append(once(contender, measure))

    size = count * elements * 4 / 2**20
    print(f"{count} tensors, {size:.0f} MiB, {torch.get_num_threads()} torch threads: median (min to max)")
    for name, rounds in results.items():
        print_medians(name, {figure: [found[figure] for found in rounds] for figure in rounds[0]})


if __name__ == "__main__":
    main()
