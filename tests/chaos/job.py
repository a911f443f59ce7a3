"""The training job that the faults hit. It has two ranks, saves, sharded exports and retention.

Every start is the same command. It trains until the step in `CHAOS_FOLDER/last-step`, or for ever.
"""

import contextlib
import ctypes
import hashlib
import os
import pathlib
import signal
import sys
import time

import torch
from torch import distributed, nn

from determined_lite import core, data, errors

RUN = "chaos"
KEEP = core.Keep(latest=2, best=1, metric="loss")
SAVE_EVERY, VALIDATE_EVERY, EXPORT_EVERY = 3, 6, 12
STARTED, UNEXPECTED = "chaos: started", "chaos: unexpected"
HANGS = {
    "sleeps": lambda: time.sleep(10**6),
    "holds the GIL": lambda: ctypes.PyDLL(None).sleep(10**6),
    "stops": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}

_STEP_SECONDS = 0.03


class PeerLost(Exception):
    """The script's own process group has lost a rank."""


@contextlib.contextmanager
def _with_peers():
    try:
        yield
    except RuntimeError as error:
        raise PeerLost(str(error)) from None


class Training:
    """Implements momentum by hand, because torch.optim doubles the time that a start takes."""

    def __init__(self, rank):
        torch.manual_seed(0)
        rows = torch.randn(100, 8)
        self.model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Dropout(0.2), nn.Linear(512, 1))
        self.model[0].requires_grad_(False)  # A bucket copies frozen weights from save to save.
        self.batches = data.ResumableLoader(
            torch.utils.data.TensorDataset(rows, rows.sum(1, keepdim=True).sin()), batch_size=8, seed=0
        )
        self.momentum = [torch.zeros_like(weight) for weight in self.model[3].parameters()]
        self.average = nn.Linear(256, 256, bias=False)  # It is large enough for an overlapped copy.
        self.state = {
            "model": self.model,
            "momentum": self.momentum,
            "average": self.average,
            "data": self.batches,
        }
        torch.manual_seed(1 + rank)

    def step(self):
        self.average.weight.data.lerp_(self.model[3].weight.data[:, :256], 0.1)  # This races with that copy.
        inputs, targets = next(self.batches)
        loss = nn.functional.mse_loss(self.model(inputs), targets)
        weights = list(self.model[3].parameters())
        gradients = torch.autograd.grad(loss, weights)
        shared = torch.cat([gradient.flatten() for gradient in gradients])
        with _with_peers():
            distributed.all_reduce(shared)
        parts = shared.split([weight.numel() for weight in weights])
        with torch.no_grad():
            for weight, momentum, part in zip(weights, self.momentum, parts, strict=True):
                weight -= 1e-3 * momentum.mul_(0.5).add_(part.view_as(weight))
        return loss.item()

    def fingerprint(self):
        tensors = [*self.model.state_dict().values(), *self.momentum, torch.get_rng_state()]
        tensors.append(self.average.weight.detach().clone())  # After a NumPy view, it is copied at once.
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def undisturbed(rank, last_step):
    """The losses and the fingerprint of the same training, with no saves and no restarts."""
    distributed.init_process_group("gloo")
    training = Training(rank)
    return [training.step() for _ in range(last_step)], training.fingerprint()


def train(rank):
    try:
        with _with_peers():
            distributed.init_process_group("gloo")
        with core.init(run=RUN, keep=KEEP) as ctx:
            print(STARTED, flush=True)
            _loop(ctx, rank, pathlib.Path(os.environ["CHAOS_FOLDER"]))
    except (errors.Error, PeerLost):
        raise
    except Exception as error:
        print(f"{UNEXPECTED} {error!r}", flush=True)
        raise
    distributed.destroy_process_group()


def _loop(ctx, rank, folder):
    last_step = int((folder / "last-step").read_text()) if (folder / "last-step").exists() else sys.maxsize
    training = Training(rank)
    for step in range(ctx.checkpoint.resume(training.state) + 1, last_step + 1):
        loss = training.step()
        time.sleep(_STEP_SECONDS)
        ctx.train.report_training_metrics(step, {"loss": loss})
        if step % VALIDATE_EVERY == 0:
            ctx.train.report_validation_metrics(step, {"loss": loss})
        if step % EXPORT_EVERY == 0:
            with ctx.checkpoint.store_path({"steps_completed": step}, shard=True) as (path, _):
                _export(path / f"export-{rank}", training)
        stop = ctx.preempt.should_preempt()
        if stop or step % SAVE_EVERY == 0 or step == last_step:
            ctx.checkpoint.save(training.state, step, overlap=step % 2 == 1)
        if stop:
            return
        _hang_if_asked(folder / f"hang-{rank}")  # Before the first step, it would count as a slow start.
    (folder / f"fingerprint-{rank}").write_text(training.fingerprint())


def _hang_if_asked(request):
    if request.exists():
        how = request.read_text()
        request.unlink()
        while True:
            HANGS[how]()


def _export(path, training):
    try:
        path.write_text(training.fingerprint())
    except OSError as error:  # The script's own write failed, so this is not a library error.
        raise errors.StorageError(f"The export failed: {error}") from error
