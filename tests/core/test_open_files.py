import gzip
import io
import tarfile
import zipfile

import pytest

from determined_lite import core, open_run


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
@pytest.mark.slow
def test_files_and_archives_that_are_left_open_are_stored_whole(any_storage):
    with core.init(checkpoint_storage=any_storage, run="job") as ctx:
        with ctx.checkpoint.store_path() as (path, uuid):
            plain = (path / "plain").open("w")
            packed = gzip.open(path / "text.gz", "wt")  # noqa: SIM115
            zipped = zipfile.ZipFile(path / "files.zip", "w")
            tarred = tarfile.open(path / "files.tgz", "w:gz")  # noqa: SIM115
            plain.write("buffered")
            packed.write("packed")
            zipped.writestr("a", "zipped")
            tarred.addfile(tarfile.TarInfo("b"), io.BytesIO())
        for file in (plain, packed, zipped, tarred):
            file.close()
        with ctx.checkpoint.restore_path(uuid) as path:
            assert (path / "plain").read_text() == "buffered"
            assert gzip.decompress((path / "text.gz").read_bytes()) == b"packed"
            with zipfile.ZipFile(path / "files.zip") as zipped, tarfile.open(path / "files.tgz") as tarred:
                assert (zipped.read("a"), tarred.getnames()) == (b"zipped", ["b"])


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
@pytest.mark.parametrize("checkpoints", [1, 2])
@pytest.mark.slow
def test_a_write_after_the_block_fails_the_run_but_no_later_checkpoint(any_storage, checkpoints):
    with pytest.raises(RuntimeError, match="weights was written to after its store_path block"):
        with core.init(checkpoint_storage=any_storage, run="job") as ctx:
            with ctx.checkpoint.store_path() as (path, _):
                file = (path / "weights").open("w")
            file.write("late")
            for _ in range(checkpoints - 1):
                with ctx.checkpoint.store_path():
                    pass
                pytest.fail("the script went on")
    file.close()
    run = open_run("job", any_storage)
    assert (run.state, len(run.checkpoints())) == ("failed", checkpoints)


def test_upload_stores_what_is_still_buffered(folder_storage, tmp_path):
    with core.init(checkpoint_storage=folder_storage) as ctx, (tmp_path / "log").open("w") as log:
        log.write("buffered")
        uuid = ctx.checkpoint.upload(tmp_path)
        log.write(" and more")
        with ctx.checkpoint.restore_path(uuid) as path:
            assert (path / "log").read_text() == "buffered"
