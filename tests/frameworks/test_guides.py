"""The examples for Accelerate and PEFT, and the settings that the callbacks record."""

import json
import pathlib
import signal

import pytest

from determined_lite import list_runs
from tests.cli.support import as_json, det_lite
from tests.frameworks.forking import EXAMPLES
from tests.frameworks.support import check_kill_and_resume, only_run

pytestmark = pytest.mark.xdist_group("frameworks")

SHORT = ("--steps", 12, "--save-every", 3)
STOPS = {"kill_at": 8, "stop_at": 10, "last": 12}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_accelerate_resumes_bit_for_bit(server, tmp_path, ranks):
    setting = ranks, tmp_path / "plain", tmp_path / "rough"
    check_kill_and_resume(server, tmp_path, [EXAMPLES / "accelerate_loop.py", *SHORT], setting, **STOPS)


@pytest.mark.slow
@pytest.mark.parametrize("way", [(), ("--own-loop",)], ids=["trainer", "own loop"])
def test_peft_resumes_bit_for_bit_and_stores_no_base_model(server, tmp_path, way):
    setting = 1, tmp_path / "plain", tmp_path / "rough"
    run, _ = check_kill_and_resume(
        server, tmp_path, [EXAMPLES / "peft_lora.py", *SHORT, *way], setting, **STOPS
    )
    stored = b"".join(it.read_bytes() for it in (tmp_path / "rough" / run.checkpoint().uuid).rglob("*.*"))
    assert b"lora_A" in stored and b"wte" not in stored


def test_lora_runs_are_compared_by_settings_that_nobody_passed(server, tmp_path):
    for options in (["--rank", 2], ["--rank", 4, "--lr", 0.02]):
        server.run(tmp_path, EXAMPLES / "peft_lora.py", "--steps", 1, *options)
    storage = tmp_path / "storage"
    first, second = list_runs(storage)
    assert first.hparams == {}
    expected = {"learning_rate": 0.01, "batch_size": 16, "scheduler": "linear", "optimizer": "AdamW"}
    expected |= {"peft.r": 2, "peft.peft_type": "LORA", "peft.target_modules": '["c_attn"]'}
    assert {name: first.summary()[f"trainer.{name}"] for name in expected} == expected
    assert as_json("diff", first.name, second.name, "--storage", storage)["trainer"] == {
        "learning_rate": {"a": 0.01, "b": 0.02},
        "peft.r": {"a": 2, "b": 4},
    }
    headings = det_lite("runs", "--storage", storage).stdout.splitlines()[0].split()
    assert [it for it in headings if "trainer" in it] == ["trainer.learning_rate", "trainer.peft.r"]
    [chosen] = as_json(
        "runs", "--storage", storage, "--hparam", "trainer.peft.r>2", "--sort", "learning_rate"
    )
    assert chosen["name"] == second.name


LIGHTNING = """
import os, lightning, torch
from determined_lite.integrations.lightning import DetCallback

class Model(lightning.LightningModule):
    def __init__(self, width, api_key):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, width)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=float(os.environ["RATE"]))
        return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer)]

options = {"max_steps": 6, "accumulate_grad_batches": 2, "log_every_n_steps": 1, "logger": False}
trainer = lightning.Trainer(callbacks=[DetCallback()], enable_checkpointing=False, **options)
trainer.fit(Model(3, "not-a-real-key"), torch.utils.data.DataLoader(torch.ones(16, 1), batch_size=4))
"""


def test_a_changed_setting_continues_the_run_and_each_checkpoint_keeps_its_own(server, tmp_path):
    script = pathlib.Path(tmp_path, "fit.py")
    script.write_text(LIGHTNING)
    server.run(tmp_path, script, env={"RATE": 0.1}, signal_at=(3, signal.SIGTERM))
    server.run(tmp_path, script, env={"RATE": 0.2})
    run = only_run(tmp_path)
    summary = run.summary()
    assert (run.state, len(run.attempts)) == ("completed", 2)
    expected = {"learning_rate": 0.2, "batch_size": 8, "scheduler": "LinearLR", "model.width": 3}
    assert {name: summary[f"trainer.{name}"] for name in expected} == expected
    assert "not-a-real-key" not in json.dumps(summary, default=str)
    changes = as_json("diff", f"{run.name}@2", run.name, "--storage", tmp_path / "storage")["trainer"]
    assert changes == {"learning_rate": {"a": 0.1, "b": 0.2}}
