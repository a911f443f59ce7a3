"""The part of a save that happens behind the training loop."""

import threading
import traceback
from collections.abc import Callable

from determined_lite import errors
from determined_lite._internal.backends.base import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.ranks.agreement import run_and_allgather, run_on_all
from determined_lite._internal.ranks.group import Group
from determined_lite._internal.state import file_format, file_plan
from determined_lite._internal.state.capture import Snapshot
from determined_lite._internal.state.writer import Previous, Writer
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore

_CALL = "checkpoint.save()"


class AsyncSave:
    """One save on a thread of its own."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.error: BaseException | None = None
        self.reported = False
        self._work = [work]  # taken by whoever does it, so that a handle does not keep the snapshot
        self._started = False
        self._ended = threading.Event()
        # A daemon, so that an interrupted wait can still end the process.
        self._thread = threading.Thread(target=self._run, name="det-lite: save", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:  # The thread limit is reached, or Python 3.12 and later is exiting.
            self._run()
        self._started = True

    def finish(self) -> None:
        if not self._started:  # A signal's exception left start(), before or after the thread began.
            self._run()
        # An interrupted Thread.join() takes the thread for ended, so the long wait is on the event.
        self._ended.wait()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        try:
            work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self.error = error
        finally:
            del work  # An error's traceback keeps this frame.
            self._ended.set()


def store_snapshot(
    store: ObjectStore,
    registry: CheckpointRegistry,
    group: Group,
    draft: PendingCheckpoint,
    snapshot: Snapshot,
    previous: Previous | None,
) -> Previous | None:
    """Store and commit every rank's snapshot. Returns what the next save may copy files from."""
    # In a folder, a copy costs as much as a write, and a link would share its damage.
    incremental = store.local_root is None
    writer = Writer(store, snapshot, group.rank, previous if incremental else None)
    offer = run_on_all(group, _CALL, lambda: writer.offer(compare=incremental or group.size > 1))
    offers = group.gather(_CALL, offer)

    def begin() -> file_plan.Plan:
        assert offers is not None
        plan = file_plan.plan(offers, fine=incremental and previous is None)
        registry.begin(draft)
        return plan

    def commit() -> None:
        try:
            index = file_format.dump_index(
                file_format.Index(draft.metadata["steps_completed"], group.size, files)
            )
            index_entry = transfer.upload(store, draft.uuid, {file_format.INDEX_FILE: [index]})
        except BaseException:
            registry.abandon(draft)
            raise
        registry.commit(draft, [*files.values(), *index_entry])

    plan = group.run_on_chief(_CALL, begin)
    try:
        stored = run_and_allgather(group, _CALL, lambda: (writer.write(draft.uuid, plan), writer.versions))
    except BaseException as error:
        # If a rank died, others may still be writing. The next attempt then sweeps up by the intent.
        if group.rank == 0 and not isinstance(error, errors.RankFailed):
            registry.abandon(draft)
        raise
    files = {file.path: file for of_rank, _ in stored for file in of_rank}
    versions = {key: version for _, of_rank in stored for key, version in of_rank.items()}
    group.run_on_chief(_CALL, commit)
    return Previous(draft.uuid, writer.records, files, versions) if incremental else None
