"""Which of a trial's saves copy the weights during the next batch, and what those saves hold."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import determined_lite
from determined_lite import pytorch
from tests.state.test_overlap import WIDTH, copy_held_back


class OwnLayer(torch.nn.Linear):
    pass


class OwnOptimizer(torch.optim.SGD):
    pass


class Model(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.scale = layer(WIDTH, WIDTH), torch.nn.Parameter(torch.ones(WIDTH))

    def forward(self, batch):
        return (self.layer(batch) * self.scale).square().mean()


class WideTrial(pytorch.PyTorchTrial):
    def __init__(self, context, layer=torch.nn.Linear, optimizer=torch.optim.SGD, adapt=None):
        self.context, self.model = context, context.wrap_model(Model(layer))
        self.optimizer = context.wrap_optimizer(optimizer(self.model.parameters(), 0.1, momentum=0.9))
        if adapt:
            adapt(context.experimental)

    def build_training_data_loader(self):
        return pytorch.DataLoader(torch.ones(2, WIDTH))

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.model(batch))
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"loss": self.model(batch)}


def start_a_thread(owner):
    owner.pool = ThreadPoolExecutor(1)
    owner.pool.submit(int).result()


@pytest.mark.parametrize(
    ("options", "overlaps"),
    [
        ({}, True),
        ({"layer": OwnLayer}, False),
        ({"optimizer": OwnOptimizer}, False),
        ({"adapt": start_a_thread}, False),
        ({"adapt": pytorch.PyTorchExperimentalContext.disable_overlapped_saves}, False),
    ],
)
def test_a_save_between_batches_overlaps_with_torchs_layers_and_optimizers(tmp_path, options, overlaps):
    deferred, weights = [], []
    with pytorch.init(checkpoint_storage=tmp_path, run="wide") as context:
        trial, checkpoints = WideTrial(context, **options), context._core.checkpoint
        save = checkpoints.save

        def save_and_look(*arguments, **named):
            weights.append(copy.deepcopy(trial.model.state_dict()))
            with copy_held_back():
                saving = save(*arguments, **named)
                deferred.append(torch._C._is_cow_tensor(trial.model.layer.weight))
                trial.model.layer.weight.data.add_(0.01)
            saving.wait()  # Otherwise the next call could hold back this copy too.
            return saving

        checkpoints.save = save_and_look
        pytorch.Trainer(trial, context).fit(pytorch.Batch(1), max_length=pytorch.Batch(3))
    assert deferred == [overlaps, overlaps, False]
    saves = determined_lite.open_run("wide", tmp_path).checkpoints()
    for checkpoint, expected in zip(saves, weights, strict=True):
        assert "WideTrial" in (tmp_path / checkpoint.uuid / "load_data.json").read_text()
        loaded = pytorch.load_trial_from_checkpoint_path(tmp_path / checkpoint.uuid, WideTrial)
        torch.testing.assert_close(loaded.model.state_dict(), expected, rtol=0, atol=0)
