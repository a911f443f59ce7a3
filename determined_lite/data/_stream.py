"""An endless stream of batches from shards that have no index."""

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Literal

from determined_lite import errors
from determined_lite._internal.state.loading import finding
from determined_lite._internal.util.extras import missing_extra
from determined_lite.data import _skips
from determined_lite.data._arguments import Ranks, whole_number
from determined_lite.data._shards import Shards
from determined_lite.data._stream_position import StreamPosition

_WAY_OUT = "Build the stream as before, or start a new run from these weights with warm_start."


class ResumableStream:
    """An endless iterator of batches from shards that have no index, which resumes exactly.

    Each epoch shuffles the shards and their samples, and gives every sample once. The batches do not
    depend on `num_workers`. Put the stream in the `state` given to `save` and `resume`: its state holds
    no samples, and a resume reads only the shards that were open.

    Args:
        shards: Paths, URLs, or anything else that `read` takes. Their order does not matter.
        read: Yields the samples of one shard, in the same order at each call.
        batch_size: The number of samples in one rank's batch.
        seed: Decides the order. Every rank must give the same.
        shuffle_buffer: How many samples are held for shuffling, for all open shards together.
        open_shards: How many shards are read side by side. At most this many workers are started.
        split: With `"samples"`, every rank reads every shard and keeps its own samples. With `"shards"`,
            each rank reads only its own shards, and begins its next epoch when they end.
        rank: With `world_size`, this defaults to torch's default process group, else to the launcher's.
        world_size: The number of ranks that divide the data.
        num_workers: This and the remaining arguments are those of `torch.utils.data.DataLoader`.

    Raises:
        ValueError: There are too few shards, or an argument is out of range.

    Example:
        ```python
        def read(path):
            with open(path) as lines:
                for line in lines:
                    yield torch.tensor(json.loads(line)["tokens"])


        batches = data.ResumableStream(glob.glob("data/*.jsonl"), read=read, batch_size=32, seed=0)
        ```
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        batch_size: int = 1,
        *,
        seed: int = 0,
        shuffle_buffer: int = 4096,
        open_shards: int = 8,
        split: Literal["samples", "shards"] = "samples",
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        multiprocessing_context: Any = None,
    ) -> None:
        try:
            import torch
        except ImportError as error:
            raise missing_extra("ResumableStream", "torch") from error
        from determined_lite.data._epochs import Epochs
        from determined_lite.data._lanes import Source
        from determined_lite.data._watch import Watch

        if not callable(read):
            raise TypeError(f"read must be a function that yields the samples of one shard, not {read!r}")
        if split not in ("samples", "shards"):
            raise ValueError(f"split must be 'samples' or 'shards', not {split!r}")
        self._shards, self._ranks = Shards(shards), Ranks(rank, world_size)
        ranks = self._ranks.rank, self._ranks.size
        # Ranks divide either the shards or the samples in them.
        (part, parts), sharing = (ranks, (0, 1)) if split == "shards" else ((0, 1), ranks)
        lanes = min(whole_number("open_shards", open_shards, least=1), len(self._shards.all) // parts)
        if not lanes:
            raise ValueError(
                f"split='shards' needs a shard for each of the {parts} ranks, and there are "
                f"{len(self._shards.all)}. Use split='samples'."
            )
        shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer, least=0)
        self._source = Source(
            read,
            collate_fn or torch.utils.data.default_collate,
            whole_number("seed", seed),
            max(-(-shuffle_buffer // lanes), 1),
            whole_number("batch_size", batch_size, least=1),
            *sharing,
        )
        self._settings = {
            "seed": self._source.seed,
            "shuffle_buffer": shuffle_buffer,
            "split": split,
            **({"world_size": parts, "rank": part} if split == "shards" else {}),
            "open_shards": lanes,
        }
        options = {
            "num_workers": min(whole_number("num_workers", num_workers, least=0), lanes),
            "pin_memory": pin_memory,
            "prefetch_factor": prefetch_factor,
            "timeout": timeout,
            "multiprocessing_context": multiprocessing_context,
        }
        self._epochs = Epochs(self._source, self._shards.all, part, parts, options)
        self._watch = Watch(read, collate_fn, loads_ahead=True)
        self._position = StreamPosition.start(0, lanes)
        self._consumed, self._skips = 0, _skips.Skips()
        self._steps: Generator[tuple[Any, StreamPosition], None, None] | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._position.epoch

    @property
    def batches_consumed(self) -> int:
        """How many batches have been returned in all epochs. Prefetched ones do not count."""
        return self._consumed

    def __iter__(self) -> "ResumableStream":
        return self

    def __next__(self) -> Any:
        while self._skips.is_due(self._consumed):
            self._draw()
            self._skips.count += 1
        batch = self._draw()
        self._consumed += 1
        return batch

    def _draw(self) -> Any:
        if self._steps is None or self._watch.has_changed():
            self.close()
            self._ranks.check()
            self._watch.begin()
            self._steps = self._epochs.steps(self._position)
        epoch = self.epoch
        try:
            batch, self._position = next(self._steps)
        except BaseException:
            self.close()  # The next call tries the same batch again.
            raise
        in_tail = self._position.tail or self.epoch != epoch  # This process collates an epoch's last batches.
        self._watch.after_batch(from_worker=self._epochs.options["num_workers"] > 0 and not in_tail)
        return batch

    def close(self) -> None:
        """End the workers. The position is kept, and the next batch reads the open shards again."""
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()

    def state_dict(self) -> dict[str, Any]:
        """The position, and the settings that it depends on."""
        finding.note_asked(self)
        return {
            "shards": dict(self._shards.identity),
            "settings": dict(self._settings),
            "step": [self._source.batch_size, self._source.world_size],
            **self._position.to_state(),
            "batches_consumed": self._consumed,
            **self._skips.to_state(),
        }

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise `StateMismatch` if `state` is a position in some other order of samples."""
        if not isinstance(state, Mapping) or (state.keys() ^ self.state_dict().keys()) - {_skips.KEY}:
            raise errors.StateMismatch("The saved value is not the state of a ResumableStream.")
        if difference := self._shards.difference(state["shards"]):
            raise errors.StateMismatch(f"{difference}. {_WAY_OUT}")
        for name, value in self._settings.items():
            if (saved := state["settings"].get(name)) != value:
                raise errors.StateMismatch(
                    f"The stream's {name} is {value}, and its position was saved with {saved}. {_WAY_OUT}"
                )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position."""
        self.check_state_dict(state)
        self.close()
        self._position = StreamPosition.from_state(state)
        if list(state["step"]) != [self._source.batch_size, self._source.world_size]:
            self._position = self._position.between_rounds(*state["step"])
        self._consumed = state["batches_consumed"]
        self._skips.load_state(state)

    def _division_among_ranks(self) -> dict[str, Any]:
        """What `resume()` compares among the ranks."""
        shards = self._shards.identity["files"] or self._shards.identity["names"]
        division = {**self._settings, "list of shards": shards, "rank": None, "world_size": self._ranks.size}
        return division | ({"batch_size": self._source.batch_size} if self._source.world_size > 1 else {})
