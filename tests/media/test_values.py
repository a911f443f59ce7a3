"""What each kind of value becomes."""

import datetime
import json
import math
import random
import threading
import types

import matplotlib.figure
import numpy
import pytest
import torch
from PIL import Image
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util import tensor_util

from determined_lite import core, errors, open_run
from determined_lite._internal.media import images
from tests.cli.support import as_json, det_lite
from tests.media.support import board, pixels
from tests.support.training import files_under


def reported(storage, media, **options):
    with core.init(checkpoint_storage=storage, run="job", **options) as ctx:
        ctx.train.report_media(3, media)
    return {it.name: it.read() for it in open_run("job", storage).media()}


def test_images_of_every_layout_keep_their_pixels(tmp_path):
    rgb = numpy.random.default_rng(0).integers(0, 256, (5, 7, 3), numpy.uint8)
    floats = torch.tensor(rgb).permute(2, 0, 1) / 255
    signed = floats * 2 - 1
    signed[0, 0, 0], rgb[0, 0, 0], floats[0, 0, 0] = -1, 0, 0
    same = {
        "last": rgb,
        "first": floats.requires_grad_(),
        "signed": signed,
        "integers": rgb.astype(numpy.int64),
        "pillow": Image.fromarray(rgb),
        "batch of one": floats[None],
    }
    figure = matplotlib.figure.Figure(figsize=(1, 0.5), dpi=40, facecolor="red")
    canvas = figure.canvas
    found = reported(
        tmp_path,
        {
            **same,
            "figure": figure,
            "odd": torch.tensor([[math.nan, math.inf], [0.5, -math.inf]], dtype=torch.bfloat16),
            "mask": numpy.eye(2, dtype=bool),
            "batch": torch.ones(3, 1, 5, 7),
            "list": [rgb, Image.new("L", (2, 2), 9)],
        },
    )
    for name in same:
        assert (pixels(found[name]) == rgb).all(), name
    assert pixels(found["figure"]).shape == (20, 40, 4) and figure.canvas is canvas
    assert pixels(found["figure"])[10, 20].tolist() == [255, 0, 0, 255]
    assert pixels(found["odd"]).tolist() == [[0, 255], [128, 0]]
    assert pixels(found["mask"]).tolist() == [[255, 0], [0, 255]]
    assert pixels(found["batch"]).shape == (12, 16) and (pixels(found["batch"]) == 255).sum() == 3 * 5 * 7
    assert pixels(found["list"])[0, 9].tolist() == [9, 9, 9]


def test_text_tables_and_histograms_are_read_back_and_reach_tensorboard_as_text(tmp_path):
    text = "a <eos> *b*\n![c](http://127.0.0.1/d) é"
    found = reported(
        tmp_path,
        {
            "text": text,
            "table": [{"prompt": "<b>", "score": torch.tensor(0.5)}, {"prompt": "b", "ids": [1, 2]}],
            "lines": ["one", "two"],
            "empty": [],
            "weights": torch.tensor([0, 1, 1, 64, math.nan, math.inf]),
            "constant": [2, 2],
            "extreme": numpy.array([-1.7e308, 1.7e308]),
            "nothing": torch.zeros(0),
        },
    )
    assert found["text"] == text
    assert found["table"] == [
        {"prompt": "<b>", "score": 0.5, "ids": None},
        {"prompt": "b", "score": None, "ids": [1, 2]},
    ]
    assert (found["lines"], found["empty"]) == ([{"text": "one"}, {"text": "two"}], [])
    assert found["weights"] == {
        "edges": list(range(65)),
        "counts": [1, 2, *[0] * 61, 1],
        "sum": 66,
        "sum_of_squares": 4098,
        "not_finite": 2,
    }
    assert [sum(found[name]["counts"]) for name in ("constant", "extreme", "nothing")] == [2, 2, 0]

    shown = board(tmp_path / "local/tensorboard/experiment/job/trial/0")
    arrays = {tag: tensor_util.make_ndarray(events[0].tensor_proto) for tag, (_, events) in shown.items()}
    assert (shown["media/weights"][0], arrays["media/weights"][:, 2].sum()) == ("histograms", 4)
    pages = {tag: text_array_to_html(arrays[tag], True) for tag, (it, _) in shown.items() if it == "text"}
    assert not any(markup in "".join(pages.values()) for markup in ("<img", "<em>", "<b>", "<eos>"))
    assert "eos" in pages["media/text"] and pages["media/table"].count("<tr>") == 3


def test_the_call_copies_and_another_thread_encodes(tmp_path, monkeypatch):
    may_encode, to_png = threading.Event(), images.to_png

    def held(batches):
        assert may_encode.wait(60)
        return to_png(batches)

    monkeypatch.setattr(images, "to_png", held)
    image, values, rows = torch.ones(2, 2), numpy.ones(3), [{"ids": [1]}]
    before = set(threading.enumerate()), random.getstate()
    with core.init(checkpoint_storage=tmp_path, run="job") as ctx:
        ctx.train.report_media(1, {"a": image, "b": values, "c": rows})
        image.zero_()
        values[:] = 0
        rows[0]["ids"].clear()
        may_encode.set()
    assert (set(threading.enumerate()), random.getstate()) == before
    a, b, c = (it.read() for it in open_run("job", tmp_path).media())
    assert (pixels(a).min(), b["sum"], c) == (255, 3, [{"ids": [1]}])


@pytest.mark.parametrize(
    ("media", "error", "message"),
    [
        ({"a": 0.5}, TypeError, "single numbers as metrics"),
        ({"a": torch.ones(8, 8, 8)}, ValueError, r"pass its flatten\(\)"),
        ({"a": torch.ones(0, 3, 8, 8)}, ValueError, "no pixels"),
        ({"a": [[1, 2], [3, 4]]}, TypeError, "make each row a dict"),
        ({"a": [{"b": torch.ones(3, 32, 32)}]}, TypeError, "a table cannot hold"),
        ({"a": numpy.array(["b"])}, TypeError, "needs real numbers"),
        ({"": "b"}, ValueError, "not empty"),
        ("text", TypeError, "must be a dict"),
    ],
)
def test_a_mistake_is_raised_at_the_call(media, error, message):
    with pytest.raises(error, match=message):
        core.DummyTrainContext().report_media(1, media)


def test_secrets_are_hidden_in_text_tables_and_names(tmp_path):
    secret = "k3y-of-the-media-test"
    table = [{"call": f"get({secret})", "password": "another-0ne-here", secret: [secret]}]
    found = reported(
        tmp_path, {f"by {secret}": f"sent {secret}", "table": table}, hparams={"api_key": secret}
    )
    assert found == {
        "by ********": "sent ********",
        "table": [{"call": "get(********)", "password": "********", "********": ["********"]}],
    }
    stored = b"".join(files_under(tmp_path).values())
    assert not any(part in stored for part in (b"k3y", b"0ne"))


def test_an_image_among_the_metrics_becomes_media(tmp_path, caplog):
    image, matrix = torch.rand(3, 224, 224), torch.ones(230, 230, dtype=torch.int64)
    with core.init(checkpoint_storage=tmp_path, run="job") as ctx:
        for step in (1, 2):
            ctx.train.report_training_metrics(step, {"loss": 1, "in": image}, [{"grey": image[0]}])
        ctx.train.report_validation_metrics(
            2, {"loss": 2, "out": {"all": [image]}, "small": image[:, :2, :2]}
        )
        ctx.train.report_metrics("test", 2, {"confusion": matrix})
    run = open_run("job", tmp_path)
    assert [(it.steps_completed, it.name) for it in run.media()] == [
        (1, "grey"),
        (1, "in"),
        (2, "grey"),
        (2, "in"),
        (2, "validation/out.all"),
    ]
    assert run.metrics()[0] == {"loss": 1, "steps_completed": 1, "batch_metrics": [{}]}
    assert run.metrics("validation") == [
        {"loss": 2, "small": image[:, :2, :2].tolist(), "steps_completed": 2}
    ]
    assert run.metrics("test")[0]["confusion"] == matrix.tolist()
    assert caplog.text.count("The metric 'in' is an image") == 1 and "report_media()" in caplog.text
    assert ".media" not in det_lite("metrics", "job", "--storage", tmp_path).stderr


def test_the_command_lists_and_downloads_and_names_stay_inside_the_folder(tmp_path):
    storage, out = tmp_path / "storage", tmp_path / "out"
    reported(storage, {"sample": torch.ones(2, 2), "../up": "text", "scores": [{"a": math.nan}]})
    listed = det_lite("media", "job", "--storage", storage).stdout.splitlines()
    assert [line.split()[:3] for line in listed[1:]] == [
        ["3", "../up", "text"],
        ["3", "sample", "image"],
        ["3", "scores", "table"],
    ]
    before = files_under(storage)
    text, image, table = as_json("media", open_run("job", storage).url, "--download", out, "--step", 3)
    written = {str(out / path): data for path, data in files_under(out).items()}
    assert (written[text["path"]], json.loads(written[table["path"]])) == (b"text", [{"a": None}])
    assert image["path"] == str(out / "sample/3.png") and pixels(written[image["path"]]).min() == 255
    assert files_under(storage) == before

    assert "'sample'" in det_lite("media", "job", "--storage", storage, "--name", "sampel", expect=2).stderr
    assert "nearest step is 3" in det_lite("media", "job", "--storage", storage, "--step", 5, expect=1).stderr
    assert "'job'" in det_lite("media", "jbo", "--storage", storage, expect=1).stderr


def test_a_damaged_file_is_never_returned_and_a_missing_one_is_left_out(tmp_path, caplog):
    reported(tmp_path, {"a": torch.rand(9, 9), "b": "text"})
    run, paths = open_run("job", tmp_path), sorted((tmp_path / ".det-lite/runs/job/media").iterdir())
    for path, item in zip(paths, run.media(), strict=True):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        with pytest.raises(errors.RecordCorrupt, match="is damaged"):
            item.read()
    paths[0].unlink()
    assert [it.name for it in run.media()] == ["b"] and "Leaving out 'a' of step 3" in caplog.text


def data_frame(labels, columns, *rows):
    """What we use of pandas, which the tests do not install. Each row begins with its index."""
    index = types.SimpleNamespace(names=labels)
    return types.SimpleNamespace(index=index, columns=columns, itertuples=lambda index, name: iter(rows))


def test_a_data_frame_keeps_its_labels_and_all_its_columns(tmp_path):
    frames = {
        "numbered": data_frame([None], ["a", "a"], (7, 1, datetime.timedelta(seconds=90))),
        "described": data_frame([None], ["loss"], ("mean", 0.5)),
        "grouped": data_frame(["task", "seed"], [("loss", "min"), ("n", "")], (("qa", 1), 0.5, 3)),
    }
    assert reported(tmp_path, frames) == {
        "numbered": [{"a": 1, "a.1": "0:01:30"}],
        "described": [{"index": "mean", "loss": 0.5}],
        "grouped": [{"task": "qa", "seed": 1, "loss.min": 0.5, "n": 3}],
    }
