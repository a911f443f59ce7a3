"""The writers, read back by TensorBoard's loaders."""

import numpy as np
import pytest

from determined_lite import constants, tensorboard
from determined_lite.tensorboard.metric_writers.tensorflow import TFWriter
from determined_lite.testing import get_dummy_env
from tests.support.processes import run_script, write_script
from tests.tensorboard.support import curves

TRIAL = "uuid-123/tensorboard/experiment/1/trial/1"


def test_tags_steps_and_kinds_of_value():
    writer = tensorboard.get_metric_writer()
    others = {"text": "1", "word": np.str_("1"), "array": np.ones(2), "none": None, "complex": 1j}
    batches = [{"loss": np.float32(1)}, {"loss": np.array(2)}]
    writer.on_train_step_end(10, {"loss": 9, "rate": 0.5, **others}, batches)
    writer.on_validation_step_end(10, {"loss": np.int8(3), "val_ok": np.True_})
    assert curves(tensorboard.get_base_path({})) == {
        "Determined/loss": [(8, 1), (9, 2)],
        "Determined/rate": [(10, 0.5)],
        "Determined/val_loss": [(10, 3)],
        "Determined/val_ok": [(10, 1)],
    }


def test_the_older_call_shape(tmp_path):
    writer = tensorboard.BatchMetricWriter(TFWriter(tmp_path), 2)
    for step in (1, 2):
        writer.on_train_step_end(step, [{"loss": step}] * 2)
        writer.on_validation_step_end(step, {"loss": step})
    assert curves(tmp_path) == {
        "Determined/loss": [(0, 1), (1, 1), (2, 2), (3, 2)],
        "Determined/val_loss": [(2, 1), (4, 2)],
    }
    with pytest.raises(ValueError, match="at least 1"):
        tensorboard.BatchMetricWriter(TFWriter(tmp_path), 0)


def test_a_users_writer_needs_only_the_two_older_methods():
    class Recorder(tensorboard.MetricWriter):
        def add_scalar(self, name, value, step):
            calls.append((name, value, step))

        def reset(self):
            calls.append("reset")

    calls = []
    tensorboard.BatchMetricWriter(Recorder()).on_validation_step_end(3, {"a": 1})
    assert calls == [("Determined/val_a", 1, 3), "reset"]


def test_files_made_within_a_second_stay_apart_and_in_order(tmp_path):
    writer = TFWriter(tmp_path)
    for step in range(20):
        writer.add_scalar("a", step, step)
        writer.reset()
    assert len(list(tmp_path.iterdir())) == 20
    assert curves(tmp_path) == {"a": [(step, step) for step in range(20)]}


def test_prepare_tensorboard_writes_where_its_manager_reads(tmp_path, root):
    env = get_dummy_env()
    storage = {"type": "shared_fs", "host_path": "/on/the/host", "base_path": tmp_path / "base"}
    env.experiment_config["checkpoint_storage"] = storage
    mounted, _ = tensorboard.prepare_tensorboard(env, constants.SHARED_FS_CONTAINER_PATH)
    assert str(mounted.storage_path) == "/determined_shared_fs"
    manager, writer = tensorboard.prepare_tensorboard(env, root)
    writer.on_validation_step_end(5, {"loss": 2})
    writer.on_train_step_end(5, {"loss": 1})
    writer.on_train_step_end(2, [{"older": 3}])
    manager.sync()
    assert curves(root / TRIAL) == {
        "Determined/loss": [(5, 1)],
        "Determined/val_loss": [(5, 2)],
        "Determined/older": [(100, 3)],
    }


@pytest.mark.slow
def test_without_a_framework_and_then_with_torch(tmp_path, root):
    script = write_script(
        tmp_path / "job.py",
        """
        import sys
        sys.modules.update(torch=None, tensorflow=None)
        from determined_lite import errors, tensorboard, testing
        from determined_lite.tensorboard.metric_writers.pytorch import TorchWriter

        manager, writer = tensorboard.prepare_tensorboard(testing.get_dummy_env())
        writer.on_train_step_end(1, {"loss": 1})
        try:
            TorchWriter()
        except errors.MissingExtra as error:
            print(error)

        del sys.modules["torch"]
        import torch
        through_torch = TorchWriter()
        for step in (2, 3):
            tensorboard.BatchMetricWriter(through_torch).on_train_step_end(step, {"loss": torch.tensor(2.0)})
            through_torch.reset()
        through_torch.writer.add_scalar("mine", 3, 3)
        manager.close()
        """,
    )
    assert "determined-lite[torch]" in run_script(tmp_path, script, env={"DET_LITE_STORAGE": root})
    shown = curves(root / TRIAL)
    assert sorted(shown.pop("Determined/loss")) == [(1, 1), (2, 2), (3, 2)]
    assert shown == {"mine": [(3, 3)]}
