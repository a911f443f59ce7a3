"""The trivial search of benchmarks/search.py in Optuna and Ray Tune. Ray's Python runs this file alone."""

import json
import sys
import time

STEPS = (1, 4, 16)


def run_optuna(trials):
    """Continue the study in this folder. Without trials, only import."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        for step in STEPS:
            trial.report(x, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x

    if trials:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(
            study_name="trivial",
            storage=JournalStorage(JournalFileBackend("journal.log")),
            sampler=optuna.samplers.RandomSampler(),
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=4),
            load_if_exists=True,
        )
        ends = []
        study.optimize(objective, trials, callbacks=[lambda *_: ends.append(time.perf_counter())])
        print(json.dumps(ends))


def run_ray(trials, *, reuse_actors):
    """Without trials, only import."""
    import pathlib

    import ray
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler

    def train(config):
        for step in STEPS:
            tune.report({"loss": config["x"], "batches": step})

    class Clock(tune.Callback):
        def on_trial_complete(self, **_):
            ends.append(time.perf_counter())

    if trials:
        ends = []
        ray.init(num_cpus=1, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, log_to_driver=False)
        scheduler = ASHAScheduler("batches", "loss", "min", max_t=16, grace_period=1, reduction_factor=4)
        results = tune.Tuner(
            train,
            param_space={"x": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(scheduler=scheduler, num_samples=trials, reuse_actors=reuse_actors),
            run_config=tune.RunConfig(storage_path=str(pathlib.Path.cwd()), verbose=0, callbacks=[Clock()]),
        ).fit()
        ray.shutdown()
        if results.num_errors:
            sys.exit("Ray's trials have failed.")
        print(json.dumps(ends))


if __name__ == "__main__":
    peer, count = sys.argv[1], int(sys.argv[2])
    if peer == "optuna":
        run_optuna(count)
    else:
        run_ray(count, reuse_actors=peer == "ray-reusing")
