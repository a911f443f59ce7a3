import sys

import pytest

from determined_lite import core, errors, list_runs, open_run
from determined_lite.experimental import client, core_v2
from tests.support.processes import run_script, write_script
from tests.support.training import restore, save

SCRIPT = """
    import os, signal, sys
    from determined_lite.experimental import core_v2

    def main(last=lambda: None):
        core_v2.init(config=core_v2.Config(external_experiment_id="e", external_trial_id="t"))
        core_v2.train.report_training_metrics(1, {"loss": 1})
        return last()

    def stop():
        core_v2.preempt.should_preempt()
        os.kill(os.getpid(), signal.SIGTERM)
        assert core_v2.preempt.should_preempt()

    {ending}
"""


def train(trial, x, steps, **options):
    config = core_v2.Config(
        name="A title",
        hparams={"x": x},
        data={"path": "corpus"},
        labels=["tuning"],
        searcher={"name": "random", "metric": "score", "smaller_is_better": False},
        external_experiment_id="ray/1",
        external_trial_id=trial,
    )
    core_v2.init(config=config, **options)
    try:
        done = restore(core_v2)
        for step in range(done + 1, steps + 1):
            core_v2.train.report_validation_metrics(step, {"score": step / x})
            save(core_v2, step)
    finally:
        core_v2.close()
    return done, core_v2.info._trial_info


def test_external_ids_continue_a_trial_and_gather_an_experiment(storage):
    _, first = train("a", 2, 1)
    done, again = train("a", 2, 3, keep=core.Keep(latest=1))
    _, other = train("b", 1, 2)
    assert (done, again.trial_id, again.experiment_id) == (1, first.trial_id, other.experiment_id)
    assert core_v2.info.user_data == {"path": "corpus"}
    with pytest.raises(errors.HparamsChanged):
        train("a", 3, 4)
    with pytest.raises(ZeroDivisionError):
        train("c", 0, 1)

    [experiment] = client.list_experiments()
    assert (experiment.id, experiment.name, experiment.labels) == (first.experiment_id, "A title", {"tuning"})
    assert [it.state.name for it in experiment.list_trials()] == ["COMPLETED", "COMPLETED", "ERROR"]
    assert client.get_experiment("ray/1").top_checkpoint().training.trial_id == other.trial_id
    assert open_run(client.get_trial(first.trial_id).name).checkpoint("best").steps_completed == 3


def test_the_next_init_completes_an_open_trial_unless_an_error_has_ended_it(storage, monkeypatch):
    def begin(name):
        core_v2.init(config=core_v2.Config(external_trial_id=name))

    core_v2.init(defaults=core_v2.DefaultConfig(name="x"), unmanaged=core_v2.Config(external_trial_id="open"))
    begin("retried")
    try:
        raise MemoryError
    except MemoryError:
        begin("notebook")
    monkeypatch.setattr(sys, "last_value", MemoryError(), raising=False)  # as a failed cell leaves it
    begin("after")
    begin("closed")
    core_v2.close()
    core_v2.close()
    with core_v2.init_context(config=core_v2.Config(external_trial_id="block")):
        pass
    assert {run.name: run.state for run in list_runs()} == {
        **dict.fromkeys(["open", "after", "closed", "block"], "completed"),
        **dict.fromkeys(["retried", "notebook"], "failed"),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code", "state"),
    [
        ("main()", 0, "completed"),
        ("sys.exit(main())", 0, "completed"),
        ("sys.exit(main(lambda: 3))", 3, "failed"),
        ("main(lambda: 1 / 0)", 1, "failed"),
        ("main(lambda: exit('no data'))", 1, "failed"),
        ("main(stop)", 75, "preempted"),
        ("main(lambda: signal.raise_signal(signal.SIGTERM))", 75, "preempted"),
    ],
)
def test_a_script_that_never_closes_ends_as_it_really_did(storage, tmp_path, ending, code, state):
    run_script(tmp_path, write_script(tmp_path / "train.py", SCRIPT.replace("{ending}", ending)), expect=code)
    run = open_run("e+t")
    assert (run.state, len(run.metrics())) == (state, 1)
