import contextlib
import json
import pathlib
import random

import numpy
import torch

from determined_lite import core, errors, open_run
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.stores.filesystem import FilesystemStore


class FaultyStore(FilesystemStore):
    """Calls `before_write(key)` ahead of each file of a checkpoint, to act as slow or broken storage."""

    def __init__(self, root, before_write=None):
        super().__init__(root)
        self.before_write = before_write

    def open_write(self, key):
        if self.before_write:
            self.before_write(key)
        return super().open_write(key)


def refuse(key):
    raise errors.StorageError("the disk is full")


def counting_store(location):
    """The store, and a function that returns the bytes of tensor files written since its last call."""
    store, sizes = open_store(location), []

    class Counting(type(store)):
        def put_pieces(self, key, pieces):
            super().put_pieces(key, pieces)
            sizes.append((key, sum(map(len, pieces))))

        @contextlib.contextmanager
        def open_write(self, key):
            with super().open_write(key) as file:
                yield file
                sizes.append((key, file.tell()))

    def uploaded():
        total = sum(size for key, size in sizes if key.endswith(".safetensors"))
        sizes.clear()
        return total

    store.__class__ = Counting
    return store, uploaded


def start(storage, run="run", **options):
    return core.init(run=run, checkpoint_storage=storage, **options)


def save(storage, state, step=1, **options):
    with start(storage, **options) as ctx:
        return ctx.checkpoint.save(state, step).uuid


def resume(storage, state, **options):
    with start(storage, **options) as ctx:
        return ctx.checkpoint.resume(state)


def saved_steps(storage, run="run"):
    return [checkpoint.steps_completed for checkpoint in open_run(run, str(storage)).checkpoints()]


def tensor_files(storage, uuid):
    return sorted(pathlib.Path(storage, uuid).glob("*.safetensors"))


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def seed_everything(seed):
    random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)


def draws():
    return random.gauss(0, 1), numpy.random.randn(), torch.randn(()).item()


def bits(value):
    """A form of `value` that is equal only for the same types and bits."""
    if isinstance(value, torch.Tensor):
        plain = value.full_tensor() if hasattr(value, "full_tensor") else value
        flat = (
            plain.detach().resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
        )
        return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, numpy.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if hasattr(value, "state_dict"):
        return bits(value.state_dict())
    if isinstance(value, dict):
        return type(value).__name__, [(bits(key), bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [bits(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value).__name__, sorted(map(repr, value))
    return type(value).__name__, repr(value)


def trained(model, kind=torch.optim.Adam, **options):
    """An optimizer of `model` that has taken one step."""
    optimizer = kind(model.parameters(), **options)
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer
