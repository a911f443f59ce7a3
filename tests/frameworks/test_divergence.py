import pytest

from determined_lite import open_run
from tests.frameworks.forking import EXAMPLES
from tests.support.processes import write_script

pytestmark = pytest.mark.xdist_group("frameworks")

# The optimizer ruins a weight at step 30. The Transformers Trainer hides a NaN loss from its callbacks.
RUINED = """
    import functools, itertools, runpy, sys
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from determined_lite import core
    from determined_lite.integrations import _trainer_run

    def ruin(optimizer, *_, steps=itertools.count(1)):
        if next(steps) == 30:
            optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)

    def guarded(self, context, options, seconds, original=_trainer_run.TrainerRun.__init__, **others):
        original(self, context, {**options, "run": "job", "guard": guard}, seconds, **others)

    guard = core.Guard(metric="other", retries=int(sys.argv.pop()))
    _trainer_run.TrainerRun.__init__ = guarded
    register_optimizer_step_post_hook(ruin)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("example", ["lightning_trainer.py", "transformers_trainer.py"])
@pytest.mark.slow
def test_a_trainers_weights_are_checked_and_its_guard_only_stops(server, tmp_path, example):
    script = write_script(tmp_path / "ruined.py", RUINED)
    assert "Use core.Guard(retries=0)" in server.run(tmp_path, script, EXAMPLES / example, 3, expect=1)

    output = server.run(tmp_path, script, EXAMPLES / example, 0, expect=1)
    assert "holds NaN" in output and "back at its checkpoint of step 25" in output
    first, *later = open_run("job", tmp_path / "storage")._log.state.checkpoints.values()
    assert first.step == 25 and not first.unhealthy
    assert later and all(commit.unhealthy and commit.set_aside for commit in later)
