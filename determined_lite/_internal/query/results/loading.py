"""`determined_lite.load()`."""

import os
from collections.abc import Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint.catalog import Located
from determined_lite._internal.query.checkpoints import Checkpoint
from determined_lite._internal.query.results.opening import read_save, saved_entry
from determined_lite._internal.state import file_format, handlers, tree
from determined_lite._internal.state.reader import Reader
from determined_lite._internal.state.training import fields
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util.collector import collector_paused


def load(
    checkpoint: str | os.PathLike[str] | Checkpoint, state: Mapping[str, Any], storage: Any = None
) -> int:
    """Load entries of a checkpoint into your objects, and return its step. It starts no run.

    It works in one process, however many ranks saved the checkpoint, and needs only read access. It reads
    only the files of these entries, and changes nothing until they are verified and found to fit.

    Args:
        checkpoint: A name such as `RUN@STEP`, `RUN@latest` or `RUN@best`, an id, a URL, a `Checkpoint`, or a
            folder that you have downloaded. `checkpoint.save()` must have written it.
        state: The objects to fill, under the names that `save()` was given. Any others may be left out.
        storage: Where the run is stored. The default is the same as for `core.init()`.

    Raises:
        RunNotFound: There is no such run.
        CheckpointNotFound: There is no such checkpoint, or it has been deleted.
        CheckpointCorrupt: A file differs from what was saved.
        StateMismatch: The checkpoint lacks one of the names, or does not fit its object.

    Example:
        ```python
        import determined_lite

        step = determined_lite.load(f"{ctx.info.run_name}@latest", {"model": model}, "runs")
        ```
    """
    targets = {name: target for name, target in handlers.targets(state).items() if target is not None}
    if not targets:
        raise ValueError("state is empty. Name what to load, as in {'model': model}.")

    def read(located: Located, reader: Reader) -> int:
        entries = [(target, saved_entry(reader, name)) for name, target in targets.items()]
        with file_format.parsing("A rank's file", reader.name):
            for _, saved in entries:
                fields.check(saved.content)
        restores = handlers.prepare(entries, exact=False)
        reader.fetch(record for restore in restores for record in restore.records())
        for restore in restores:
            try:
                restore.apply()
            except Exception as error:
                raise errors.StateMismatch(
                    f"Loading {tree.show((restore.saved.name,))} from checkpoint {reader.name} failed with "
                    f"{type(error).__name__}: {error}. The state is now partly loaded."
                ) from error
        return reader.index.steps_completed

    with collector_paused():
        if isinstance(checkpoint, Checkpoint):
            return read_save(checkpoint._catalog.store, checkpoint.uuid, read)
        return read_save(open_store(storage), os.fspath(checkpoint), read)
