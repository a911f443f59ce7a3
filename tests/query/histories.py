"""Random metric histories, and the plainest way to read one."""

import contextlib
import itertools
import math
import pathlib

from determined_lite import core, open_run
from determined_lite._internal.maintenance import rewind
from determined_lite._internal.record import evaluations, history
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.support.training import restore, save

GROUPS = ["training", "validation", "rare"]
NAMES = ["loss", "lr", "time", "wiki.loss", "größe", 'a"b', "steps_completed"]
ODD_VALUES = [math.nan, math.inf, -math.inf, True, 2**70, -(10**400), "1.5", "\ud800", [1, math.nan], {}]


class Crash(Exception):
    pass


def make_history(storage, rng):
    """Attempts that crash, repeat steps and are rewound, scored and forked. Returns the last run's name."""
    run, options, disorder = "job", {}, rng.choice([0, 0, 0.03, 0.2])
    for _ in range(rng.randint(1, 4)):
        with (
            contextlib.suppress(Crash),
            core.init(checkpoint_storage=storage, run=run, tensorboard_mode="MANUAL", **options) as ctx,
        ):
            train(ctx, rng, disorder)
            if rng.random() < 0.7:
                raise Crash
        if checkpoints := open_run(run, storage).checkpoints():
            chosen, chance = rng.choice(checkpoints), rng.random()
            if rng.random() < 0.3:
                chosen.report_metrics({rng.choice(NAMES[:2]): rng.random()})
            if chance < 0.2:
                rewind.rewind(rewind.plan_rewind(open_store(storage), chosen.uuid))
            elif chance < 0.4 and not options:
                run, options = "fork", {"fork": chosen.uuid}
                core.init(checkpoint_storage=storage, run=run, **options).__enter__().__exit__(
                    None, None, None
                )
    return run


def train(ctx, rng, disorder):
    step = restore(ctx)
    for _ in range(rng.randint(0, 80)):
        step = rng.randint(0, step) if rng.random() < disorder else step + rng.choice([0, 1, 1, 2])
        [group] = rng.choices(GROUPS, [20, 4, 1])
        names = rng.sample(NAMES, rng.randint(0, 2)) + ["loss"] * (rng.random() < 0.6)
        values = {name: rng.choice(ODD_VALUES) if rng.random() < 0.05 else rng.random() for name in names}
        if group == "training" and rng.random() < 0.1:
            ctx.train.report_training_metrics(step, values, [{"loss": rng.random()}])
        else:
            ctx.train.report_metrics(group, step, values)
        if rng.random() < 0.03:
            save(ctx, step)


def chunk_files(storage, run):
    return sorted(pathlib.Path(storage, ".det-lite/runs", run).glob("attempts/*/metrics/*.json"))


def as_first_release(path):
    """The first release wrote no summaries, and left nested metrics as they were."""
    rows = codec.decode(path.read_bytes())["rows"]
    for _, _, _, metrics, _ in rows:
        if "wiki.loss" in metrics:
            metrics["wiki"] = {"loss": metrics.pop("wiki.loss")}
    path.write_bytes(codec.encode({"rows": rows}))


def damage(path, rng):
    rows = codec.decode(path.read_bytes())["rows"]
    wrong = [
        ["training", -1, 0.0, {}, None],
        ["training", 1, 0.0, {}, [1]],
        ["training", 1, 0.0, {}, None, 1],
    ]
    path.write_bytes(
        rng.choice(
            [
                path.read_bytes()[:-9],
                path.read_bytes().replace(b"0.", b"1."),
                codec.encode({"rows": rows[:-1]}),
                codec.encode({"rows": [rng.choice(wrong), *rows[1:]]}),
            ]
        )
    )
    if rng.random() < 0.3:
        path.unlink()


def plain_rows(storage, run, group, all_attempts):
    """Read every report in order. A row is a dict of its step, time and metrics."""
    log = RunLog(open_store(storage), run)
    reports = history.read_history(log.store, run, log.state.attempts, abandoned=all_attempts)
    scores = [*evaluations.reports(log.state, abandoned=all_attempts)]
    passes, previous = [{}], (0, 0)
    for number, report in enumerate(itertools.chain(reports, scores)):
        attempt, abandoned, (its_group, step, time, metrics, batches) = report
        if its_group != group:
            continue
        values = metrics | ({} if batches is None else {"batch_metrics": batches})
        key, home = (number if all_attempts else step), passes[-1]
        if any(report is score for score in scores):
            home = next((it for it in reversed(passes) if key in it), home)
        elif previous[0] == attempt and step < previous[1] and key in home:
            repeated = values.keys() & home[key]["values"].keys()
            if repeated - {"steps_completed"}:
                passes.append(home := {})
        values = (home[key]["values"] if key in home else {}) | values
        home[key] = {"steps_completed": step, "time": time, "values": values}
        if all_attempts:
            home[key] |= {"attempt": attempt, "abandoned": abandoned}
        previous = attempt, step
    return [home[key] for home in passes for key in sorted(home)]
