"""A script whose media show which attempt reported them, and readers of what it leaves."""

import io

import numpy
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator

from determined_lite import core, list_media
from tests.support.training import restore, save


def report(ctx, step, mark):
    image = numpy.full((4, 6), mark, numpy.uint8)
    ctx.train.report_media(step, {"picture": image, "words": f"{mark} at {step}"})


def steps(ctx, last, mark, saves):
    for step in range(restore(ctx) + 1, last + 1):
        ctx.train.report_training_metrics(step, {"loss": 1 / step})
        report(ctx, step, mark)
        if step in saves:
            save(ctx, step)


def train(storage, last, mark, saves, run="job", **options):
    with core.init(checkpoint_storage=storage, run=run, **options) as ctx:
        steps(ctx, last, mark, saves)


def pixels(png):
    return numpy.array(Image.open(io.BytesIO(png)))


def marks(storage, run="job"):
    """The mark of each step's picture."""
    found = list_media(run, storage, name="picture")
    return {it.steps_completed: int(pixels(it.read())[0, 0]) for it in found}


def board(folder):
    """What TensorBoard's loader finds: each tag's plugin, and its tensors with their steps."""
    loader = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {
        tag: (loader.SummaryMetadata(tag).plugin_data.plugin_name, loader.Tensors(tag))
        for tag in loader.Tags()["tensors"]
    }


def shown_marks(storage, run="job"):
    plugin, events = board(storage / f"local/tensorboard/experiment/{run}/trial/0")["media/picture"]
    assert plugin == "images"
    return [(it.step, int(pixels(it.tensor_proto.string_val[2])[0, 0])) for it in events]
