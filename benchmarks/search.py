"""What a search costs for each trial, whether racing workers repeat any, and how much training ASHA saves.

python -m benchmarks.search race                   # 8 worker processes, 1,000 trivial trials, a folder
python -m benchmarks.search race --store minio
python -m benchmarks.search overhead               # one worker, beside bare starts and Optuna's journal
python -m benchmarks.search overhead --ray PYTHON  # and Ray Tune, from an environment that has ray[tune]
python -m benchmarks.search asha                   # the example, beside random search on the same points
"""

import argparse
import collections
import contextlib
import itertools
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
PEERS = pathlib.Path(__file__).with_name("search_peers.py")
PEER_TRIALS = 15
CPU = Share("cpu", {}, [])

TRIAL = """
import sys
from determined_lite.core import init

if not sys.argv[1:]:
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


def timed(command, folder, environment=None):
    """The seconds that a command takes, and the last line of its output."""
    started = time.perf_counter()
    output = subprocess.check_output([*map(str, command)], cwd=folder, env=environment)
    return time.perf_counter() - started, (output.splitlines() or [b""])[-1]


def show(what, pairs):
    """Each pair has the seconds of a trial, and of a bare start that imports the same library."""
    whole = statistics.median(whole for whole, _ in pairs) * 1000
    extra = statistics.median(whole - bare for whole, bare in pairs) * 1000
    print(f"{what:60} {whole:7.1f} ms a trial, {extra:7.1f} ms beyond Python and imports", flush=True)


def between_ends(output):
    return [later - earlier for earlier, later in itertools.pairwise(json.loads(output))]


def time_optuna(folder, spans):
    command, done = [sys.executable, PEERS, "optuna"], 0
    for span in spans:
        name = f"Optuna, trials from {span[0]}"
        _, output = timed([*command, span[0] - 1 + PEER_TRIALS - done], folder)
        show(f"{name}, in one process", [(it, 0) for it in between_ends(output)[-PEER_TRIALS:]])
        pairs = [[timed([*command, count], folder)[0] for count in (1, 0)] for _ in range(PEER_TRIALS)]
        show(f"{name}, a process each", pairs)
        done = span[0] - 1 + 2 * PEER_TRIALS


def time_ray(folder, python):
    """Ray runs in a network namespace that has only loopback."""
    # Without this file in its home, Ray asks clouds' metadata servers where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    only_loopback = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment = {**os.environ, **only_loopback, "HOME": str(folder), "RAY_TMPDIR": str(folder)}
    alone = ["unshare", "--net", "--map-root-user", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
    command = [*alone, python, PEERS]
    bare = statistics.median(timed([*command, "ray", 0], folder, environment)[0] for _ in range(3))
    for peer, name, start in (("ray", "a process each", bare), ("ray-reusing", "in one process", 0)):
        _, output = timed([*command, peer, PEER_TRIALS], folder, environment)
        show(f"Ray Tune, trials from 2, {name}", [(it, start) for it in between_ends(output)])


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
            bare, _ = timed([sys.executable, "trial.py", "only-import"], folder)
            samples[span].append((whole, bare))
        if arguments.fast_forward and number == spans[0][-1]:
            enter_without_running(experiment, spans[1][0] - 1)
        since = time.perf_counter()

    SearchWorker(experiment, [CPU], 300, {}, echo=False).run(watch)
    print(f"Ending the experiment: {(time.perf_counter() - since) * 1000 / arguments.trials:.2f} ms a trial")
    for span, pairs in samples.items():
        show(f"determined_lite, trials {span[0]} to {span[-1]}, a process each", pairs)
    time_optuna(folder, spans)
    if arguments.ray:
        time_ray(folder, arguments.ray)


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
    parser.add_argument("--ray", metavar="PYTHON", type=os.path.abspath, help="a Python that has Ray Tune")
    parser.add_argument("--fast-forward", action="store_true", help="only log the trials that are not timed")
    arguments = parser.parse_args()
    if arguments.what == "overhead" and arguments.trials < 200:
        parser.error("overhead needs 200 trials or more")
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    os.environ.update(OFFLINE_ENVIRONMENT, PATH=path)
    with tempfile.TemporaryDirectory(prefix="search-") as folder:
        {"race": race, "overhead": overhead, "asha": asha}[arguments.what](pathlib.Path(folder), arguments)


if __name__ == "__main__":
    main()
