import argparse
import itertools
import json
import math
import pickle

import numpy
import pytest
import safetensors.torch
import torch

from determined_lite._internal.launch import fingerprints
from determined_lite._internal.launch.check_resume import stop_points


def test_one_default_stop_falls_inside_an_epoch_of_any_length():
    assert stop_points(0) == stop_points(1) == []
    for calls in range(2, 2000):
        points = stop_points(calls)
        assert math.gcd(*points) == 1 and points[0] > 0 and points[-1] < calls, calls


def with_torch(folder, value, **options):
    shared = {"generator": numpy.random.RandomState(0).get_state(), "args": argparse.Namespace(lr=math.nan)}
    torch.save({**shared, "a": torch.ones(2), "b": torch.full((2,), value)}, folder / "file.pt", **options)


def with_pickle(folder, value):
    # Equal strings that are one object give other bytes than those that are not.
    names = ["".join("name") for _ in range(2)] if folder.name == "0" else ["name"] * 2
    content = {"names": names, "set": set("abc"), "b": numpy.full(2, value)}
    (folder / "file").write_bytes(pickle.dumps({**content, "itself": (loop := [])}))
    loop.append(loop)
    (folder / "loop").write_bytes(pickle.dumps(loop))


WRITERS = {
    "file.pt['b']": with_torch,
    "file['b']": with_pickle,
    "file.npz['b.npy']": lambda folder, value: numpy.savez(folder / "file", a=[1], b=[value]),
    "file.json['b']": lambda folder, value: (folder / "file.json").write_text(
        json.dumps({"a": 1, "b": value})
    ),
    "file.safetensors['b']": lambda folder, value: safetensors.torch.save_file(
        {"a": torch.ones(1), "b": torch.full((1,), value)}, folder / "file.safetensors"
    ),
    "broken.json": lambda folder, value: (folder / "broken.json").write_text(f"{{{value}"),
    "two": lambda folder, value: (folder / "two").write_bytes(pickle.dumps(0) + pickle.dumps(value)),
}


@pytest.mark.parametrize("key", WRITERS)
def test_files_are_compared_by_their_values(tmp_path, key):
    found = []
    for number, value in enumerate([1.0, 1.0, 2.0]):
        (folder := tmp_path / str(number)).mkdir()
        WRITERS[key](folder, value)
        found.append(fingerprints.of_files(folder))
    changed = [[name for name in one if one[name] != other[name]] for one, other in itertools.pairwise(found)]
    assert changed == [[], [key]]


def test_reading_a_pickle_runs_nothing(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "file").write_bytes(pickle.dumps({"it": Touches()}))
    assert "file['it']['__class__']" in fingerprints.of_files(tmp_path)
    assert not (tmp_path / "touched").exists()
