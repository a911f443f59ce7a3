"""`det-lite annotate`."""

from typing import Annotated

import typer

from determined_lite._internal.query.annotations import Change
from determined_lite._internal.query.runs import Run
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _naming, _options, _text


def annotate(
    runs: _naming.Runs = None,
    storage: _options.Storage = None,
    experiment: _naming.Experiment = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="Add a tag. Repeatable.")
    ] = None,
    untag: Annotated[
        list[str] | None, typer.Option("--untag", metavar="TAG", help="Remove a tag. Repeatable.")
    ] = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="Replace the note. '' removes it.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="TEXT", help="Set the display name. '' removes it.")
    ] = None,
    as_json: _options.Json = False,
) -> None:
    """Change the tags, note or display name of live or finished runs, and nothing else."""
    change = Change.of(tag or (), untag or (), note, name)
    logs = _naming.find_runs(open_store(storage), runs, experiment)
    for log in logs.values() if any(change) else ():
        change.apply(log)
    annotated = {label: Run(log.name, log) for label, log in logs.items()}
    rows = [
        {"name": label, "display_name": run.display_name, "tags": run.tags, "note": run.note}
        for label, run in annotated.items()
    ]
    if as_json:
        _text.write_json(rows)
    else:
        cells = ((label, run.display_name, ",".join(run.tags), run.note) for label, run in annotated.items())
        _text.write(_text.table(("RUN", "NAME", "TAGS", "NOTE"), cells, fit=True))
