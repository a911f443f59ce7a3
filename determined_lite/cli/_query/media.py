"""`det-lite media`."""

import logging
import pathlib
from typing import Annotated

import typer

from determined_lite import errors
from determined_lite._internal.query import media as query
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _naming, _options, _text

logger = logging.getLogger(__name__)


def media(
    run: Annotated[str, typer.Argument(metavar="RUN", autocompletion=_naming.complete_run)],
    storage: _options.Storage = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Only this name.")] = None,
    step: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this step.")] = None,
    download: Annotated[
        pathlib.Path | None, typer.Option(metavar="DIR", help="Write them to DIR/NAME/STEP.png and so on.")
    ] = None,
    as_json: _options.Json = False,
) -> None:
    """List or download a run's images, texts, tables and histograms."""
    store = open_store(storage)
    found = query.find(store, run, name, whole=False)
    if step is not None:
        steps = sorted({it.steps_completed for it in found}, key=lambda other: abs(other - step))
        if step not in steps:
            nearest = f" The nearest step is {steps[0]}." if steps else ""
            raise errors.Error(f"Run {run!r} has no such media at step {step}.{nearest}")
        found = [it for it in found if it.steps_completed == step]
    paths = lookup.for_each(store, lambda it: str(it.download(download)), found) if download else []
    if as_json:
        described = [
            {
                **{field: getattr(it, field) for field in ("name", "steps_completed", "kind", "size")},
                "time": _text.iso_time(it.time.timestamp()),
                **({"path": paths[index]} if paths else {}),
            }
            for index, it in enumerate(found)
        ]
        _text.write_json(described)
    elif not found:
        logger.info("No such media have been stored." if name else "No media have been stored.")
    elif download:
        _text.write([_text.plain(f"Wrote {_text.counted(len(paths), 'file')} to {download}.")])
    else:
        rows = [(it.steps_completed, it.name, it.kind, _text.size(it.size)) for it in found]
        _text.write(_text.table(("STEP", "NAME", "KIND", "SIZE"), rows, right=(0, 3)))
