"""What a search costs for each trial, whether racing workers repeat any, and how much training ASHA saves.

python -m benchmarks.search race                   # 8 worker processes, 1,000 trivial trials, a folder
python -m benchmarks.search race --store minio
python -m benchmarks.search overhead               # one worker, beside bare starts of the same script
python -m benchmarks.search asha                   # the example, beside random search on the same points
"""

import argparse
import collections
import contextlib
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import determined_lite
from determined_lite._internal.launch.devices import Share
from determined_lite._internal.launch.search_worker import SearchWorker
from determined_lite._internal.launch.trial_job import trial_job
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.loading import load_experiment
from determined_lite._internal.search.trial import TrialLog, TrialSpec
from determined_lite._internal.search.worker_heartbeat import WorkerHeartbeat
from determined_lite._internal.storage.locate import open_store
from tests.support import servers, stores
from tests.support.offline import OFFLINE_ENVIRONMENT

EXAMPLE = pathlib.Path(__file__).parents[1] / "examples/asha/experiment.yaml"
COMMAND = [sys.executable, "-m", "determined_lite", "run", "--json"]
CPU = Share("cpu", {}, [])

TRIAL = """
import sys
from determined_lite.core import init

if sys.argv[1:] == ["imports+protos"]:  # which a run imports when it first writes TensorBoard events
    import google_crc32c, tensorboard.compat.proto.event_pb2
elif not sys.argv[1:]:
    with init() as ctx:
        with open("ran", "a") as file:
            file.write(f"{ctx.info.trial.trial_id}\\n")
        for step in (1, 4, 16):
            ctx.train.report_validation_metrics(step, {"loss": ctx.hparams["x"]})
            if ctx.preempt.should_preempt():
                break
"""


def write_experiment(folder, trials):
    (folder / "trial.py").write_text(TRIAL)
    searcher = {"name": "async_halving", "metric": "loss", "max_trials": trials, "num_rungs": 3}
    config = {
        "name": "trivial",
        "entrypoint": [sys.executable, "trial.py"],
        "hyperparameters": {"x": {"type": "double", "minval": 0, "maxval": 1}},
        "searcher": {**searcher, "time_metric": "batches", "max_time": 16},
        "reproducibility": {"experiment_seed": 0},
    }
    (folder / "experiment.json").write_text(json.dumps(config))
    return folder / "experiment.json"


@contextlib.contextmanager
def storage_of(kind, folder):
    if kind == "folder":
        yield str(folder / "store")
        return
    with servers.minio() as url:
        stores.s3_client(url).create_bucket(Bucket=stores.BUCKET)
        os.environ.update(stores.s3_environment(url))
        yield f"s3://{stores.BUCKET}"


def race(folder, arguments):
    file = write_experiment(folder, arguments.trials)
    with storage_of(arguments.store, folder) as storage:
        started = time.perf_counter()
        command = [*COMMAND, file, "--storage", storage]
        workers = [
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            for _ in range(arguments.workers)
        ]
        codes = [worker.wait() for worker in workers]
        seconds = time.perf_counter() - started
        runs = determined_lite.list_runs(storage, experiment="trivial")
        points = len({run.hparams["x"] for run in runs})
    starts = collections.Counter((folder / "ran").read_text().split())
    repeated = sum(count > 1 for count in starts.values())
    print(f"{seconds:.0f} s; {len(runs)} runs on {points} points; {repeated} run twice; exit codes {codes}")
    if any(codes) or repeated or not len(starts) == points == arguments.trials:
        sys.exit("The search went wrong.")


def enter_without_running(experiment, until):
    """Give the log the entries that trials up to `until` would have left."""
    worker = WorkerHeartbeat(experiment.store, experiment.name).worker
    while experiment.state.created < until:
        trial = experiment.take(worker)
        spec = TrialSpec(**trial_job(experiment, trial, CPU, {}).trial)
        TrialLog(experiment.store, spec).enter_rungs(16, 16, trial.point[0], trial.point[0])
        experiment.end(trial, "completed")


def overhead(folder, arguments):
    """Time each trial and subtract a bare start made right after it, so that machine drift cancels."""
    file = load_experiment(write_experiment(folder, arguments.trials))
    experiment = Experiment(file, open_store(folder / "store"))
    spans = [range(71, 131), range(arguments.trials - 59, arguments.trials + 1)]
    samples = collections.defaultdict(list)
    if arguments.fast_forward:
        enter_without_running(experiment, spans[0][0] - 1)
    since = time.perf_counter()

    def watch(ended):
        nonlocal since
        if ended is None:
            return
        whole, number = time.perf_counter() - since, ended.trial.number
        for span in (span for span in spans if number in span):
            baseline = ("imports", "imports+protos")[number % 2]
            started = time.perf_counter()
            subprocess.run([sys.executable, "trial.py", baseline], cwd=folder, check=True)
            bare = time.perf_counter() - started
            samples[span, baseline].append((bare * 1000, (whole - bare) * 1000))
        if arguments.fast_forward and number == spans[0][-1]:
            enter_without_running(experiment, spans[1][0] - 1)
        since = time.perf_counter()

    SearchWorker(experiment, [CPU], 300, {}, echo=False).run(watch)
    print(f"Ending the experiment: {(time.perf_counter() - since) * 1000 / arguments.trials:.2f} ms a trial")
    for (span, baseline), pairs in samples.items():
        bare, extra = map(statistics.median, zip(*pairs, strict=True))
        print(f"Trials {span[0]} to {span[-1]}: {extra:.1f} ms beyond {baseline}, which take {bare:.0f} ms")


def asha(folder, arguments):
    points = []
    for searcher in ("async_halving", "random"):
        storage = folder / searcher
        options = ["--storage", storage, "--config", f"searcher.name={searcher}", "--workers", "1"]
        options += ["--config", f"reproducibility.experiment_seed={arguments.seed}"]
        started = time.perf_counter()
        best = json.loads(subprocess.check_output([*COMMAND, EXAMPLE, *options]))["best"]
        seconds = time.perf_counter() - started
        runs = determined_lite.list_runs(storage)
        points.append({run.name: run.hparams for run in runs})
        batches = sum(len(run.metrics()) for run in runs)
        print(f"{searcher}: {batches} batches, {seconds:.0f} s, loss {best['value']:.4f} in {best['run']}")
    if points[0] != points[1]:
        sys.exit("The two searches ran different points.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["race", "overhead", "asha"])
    parser.add_argument("--store", choices=["folder", "minio"], default="folder")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fast-forward", action="store_true", help="only log the trials that are not timed")
    arguments = parser.parse_args()
    if arguments.what == "overhead" and arguments.trials < 200:
        parser.error("overhead needs 200 trials or more")
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    os.environ.update(OFFLINE_ENVIRONMENT, PATH=path)
    with tempfile.TemporaryDirectory(prefix="det-lite-search-") as folder:
        {"race": race, "overhead": overhead, "asha": asha}[arguments.what](pathlib.Path(folder), arguments)


if __name__ == "__main__":
    main()
