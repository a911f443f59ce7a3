from tests.cli.support import as_json, det_lite
from tests.support.processes import run_script, write_script
from tests.support.training import make_run

SCRIPT = """
    import sys
    from determined_lite import core

    hparams = {"optimizer": {"lr": float(sys.argv[2])}, "layers": 2}
    with core.init(run=sys.argv[1], hparams=hparams) as ctx:
        with ctx.checkpoint.store_path({"steps_completed": 1}):
            width = WIDTH"""


def test_diff_shows_hparams_code_and_environment(storage, tmp_path):
    (tmp_path / "site/extra-1.2.dist-info").mkdir(parents=True)
    run_script(tmp_path, write_script(tmp_path / "train.py", SCRIPT.replace("WIDTH", "1")), "a", 0.1)
    script = write_script(tmp_path / "train.py", SCRIPT.replace("WIDTH", "2  # \x1b[31m"))
    run_script(tmp_path, script, "b", 0.10000001, env={"PYTHONPATH": tmp_path / "site"})

    found = as_json("diff", "a@1", "b")
    assert found["hparams"] == {"optimizer.lr": {"a": 0.1, "b": 0.10000001}}
    assert found["environment"] == {"packages.extra": {"b": "1.2"}}
    assert list(found["code"]) == ["command"] and list(found["files"]) == ["train.py"]
    lines = det_lite("diff", "a", "b").stdout.splitlines()
    assert ["optimizer.lr", "0.1", "0.10000001"] in map(str.split, lines)
    assert "-        width = 1" in lines and "+        width = 2  # \\x1b[31m" in lines
    assert det_lite("diff", "a", "a@1").stdout.count("the same") == 5


def test_diff_says_what_it_does_not_know(storage):
    make_run(storage, [1], "first")
    assert "Files: unknown" in det_lite("diff", "first", "first").stdout
    assert "Did you mean 'first'" in det_lite("diff", "first", "frist", expect=1).stderr
    assert "no checkpoint at step 7" in det_lite("diff", "first", "first@7", expect=1).stderr
