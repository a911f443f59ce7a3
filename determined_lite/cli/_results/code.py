"""`det-lite code`."""

import logging
import pathlib
from typing import Annotated

import typer

from determined_lite._internal.maintenance import code as stored_code
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _options, _text

logger = logging.getLogger(__name__)

_NAMES_LISTED = 10


def code(
    checkpoint: Annotated[
        str,
        typer.Argument(
            metavar="RUN@STEP", help="A checkpoint, or a run for its last attempt.", show_default=False
        ),
    ],
    folder: Annotated[pathlib.Path, typer.Argument(metavar="DIR", show_default=False)],
    storage: _options.Storage = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that are in the way.")
    ] = False,
) -> None:
    """Write the source and config files that made a checkpoint into a folder."""
    run, attempt, source = stored_code.find_code(open_store(storage), checkpoint)
    stored_code.write_code(source, folder, overwrite=overwrite)
    count = _text.counted(len(source.files), "file")
    line = f"Wrote {count} of run {run}, attempt {attempt}, to {folder}. The script is {source.script}."
    _text.write([_text.plain(line)])
    for title, names in (
        ("Secrets are hidden in", source.masked),
        ("The process may have read an earlier version of", source.edited),
        ("Not stored:", [f"{path}, because {reason}" for path, reason in source.left_out.items()]),
    ):
        if names:
            more = f"; and {len(names) - _NAMES_LISTED} more" * (len(names) > _NAMES_LISTED)
            logger.warning("%s %s%s.", title, "; ".join(names[:_NAMES_LISTED]), more)
