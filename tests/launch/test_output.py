import itertools
import random

import pytest

from determined_lite import errors
from determined_lite._internal.record.output import (
    CHUNK,
    OutputBuffer,
    OutputReader,
    OutputWriter,
    output_nodes,
)
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.util.redaction import StreamMasker


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
def test_a_follower_gets_every_byte_once(any_storage):
    store, generator = open_store(any_storage), random.Random(0)
    buffer, writer, reader = OutputBuffer(), OutputWriter(store, "r", 1, 2), OutputReader(store, "r", 1, 2)
    assert output_nodes(store, "r", 1) == []
    for size in (0, 1, CHUNK - 1, 0, CHUNK, 5, 2 * CHUNK + 7):
        buffer.add(data := generator.randbytes(size))
        writer.flush(buffer)
        assert b"".join(reader.read()) == data
        assert not reader.finished
    buffer.add(b"last")
    writer.close(buffer)
    assert (b"".join(reader.read()), reader.finished) == (b"last", True)
    assert output_nodes(store, "r", 1) == [2]


def test_secrets_are_masked_wherever_the_stream_is_cut():
    generator, secrets = random.Random(0), ["hunter2-hunter2-long", "hunter2-hunter2", "2-überall"]
    for _ in range(500):
        text = "".join(generator.choices([*secrets, "hunter", "2-", " ", "h"], k=6))
        data, masker = text.encode(), StreamMasker(secrets)
        cuts = [0, *sorted(generator.sample(range(1, len(data)), 3)), len(data), len(data)]
        shown = b"".join(masker.feed(data[start:end]) for start, end in itertools.pairwise(cuts))
        for secret in secrets:
            text = text.replace(secret, "********")
        assert shown.decode() == text
    assert StreamMasker(secrets).feed(b"step 1: 50% hun") == b"step 1: 50% "


class Metered(FilesystemStore):
    sent = 0
    refusing = False

    def put(self, key, data):
        if self.refusing:
            raise errors.StorageError("away")
        self.sent += len(data)
        if key.endswith("end") or b"!" in data or b"[" in data:  # A flood's zeros need not reach the disk.
            super().put(key, data)


def test_a_flood_is_bounded_and_its_end_is_kept(tmp_path):
    store, buffer = Metered(tmp_path), OutputBuffer()
    writer = OutputWriter(store, "r", 1, 0)
    for _ in range(50):
        buffer.add(bytes(4 << 20))
        writer.flush(buffer)
    buffer.add(b"the error!")
    writer.close(buffer)
    assert store.sent < 70 << 20
    assert max(tmp_path.rglob("0*.txt")).read_bytes().endswith(b"the error!")


def test_while_storage_is_down_memory_is_bounded_and_the_gap_is_named(tmp_path):
    store, buffer = Metered(tmp_path), OutputBuffer()
    writer = OutputWriter(store, "r", 1, 0)
    store.refusing = True
    for data in (b"first!", *[b"!" * (1 << 20)] * 10):
        buffer.add(data)
        with pytest.raises(errors.StorageError):
            writer.flush(buffer)
    store.refusing = False
    writer.close(buffer)
    kept = b"".join(OutputReader(store, "r", 1).read())
    assert kept == b"first!\n[det-lite: %d bytes of output were left out]\n%s" % (6 << 20, b"!" * (4 << 20))
