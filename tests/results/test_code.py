"""The source that an attempt stores, and `det-lite code`."""

import json
import pathlib
import subprocess

import pytest

from determined_lite._internal.util.source_secrets import mask_files
from tests.cli.support import det_lite
from tests.support.processes import run_script, write_script

_SCRIPT = """
    import os, sys
    from determined_lite import core
    from net import layers

    with core.init(run=os.environ.get("RUN", "job"), fork=os.environ.get("FORK")) as ctx:
        sys.path.append(os.path.abspath("../library"))
        import late
        state = {"model": {"width": layers.WIDTH}}
        ctx.checkpoint.save(state, ctx.checkpoint.resume(state) + 1)
"""


def write_files(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text if isinstance(text, bytes) else text.encode())


def read_files(folder):
    return {str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


@pytest.fixture
def project(tmp_path):
    write_files(tmp_path, {"project/net/layers.py": "WIDTH = 111\n", "library/late.py": "LATE = True\n"})
    write_script(tmp_path / "project/train.py", _SCRIPT)
    return tmp_path / "project"


@pytest.mark.slow
def test_each_checkpoint_has_its_own_code_and_each_content_is_stored_once(storage, project, tmp_path):
    for width in (111, 22222, 111):
        write_files(project, {"net/layers.py": f"WIDTH = {width}\n"})
        run_script(project, "train.py")
    run_script(project, "train.py", env={"RUN": "branch", "FORK": "job@2"})

    for name, width in (
        ("job@1", 111),
        ("job@2", 22222),
        ("job", 111),
        ("branch@2", 22222),
        ("branch@3", 111),
    ):
        det_lite("code", name, tmp_path / name)
        assert read_files(tmp_path / name) == {
            "train.py": (project / "train.py").read_bytes(),
            "net/layers.py": b"WIDTH = %d\n" % width,
            "_external/late.py": b"LATE = True\n",
        }
    stored = b"".join(read_files(pathlib.Path(storage, ".det-lite/runs/job")).values())
    assert [stored.count(text) for text in (b"WIDTH = 111", b"WIDTH = 22222", b"import late")] == [1, 1, 1]
    assert "--overwrite" in det_lite("code", "job@2", tmp_path / "job@1", expect=1).stderr
    assert "nearest are at" in det_lite("code", "job@9", tmp_path / "none", expect=1).stderr
    assert "'job'" in det_lite("code", "jbo", tmp_path / "none", expect=1).stderr
    assert not (tmp_path / "none").exists()

    det_lite("gc", "job", "--keep-latest", 1, "--yes")
    det_lite("code", "branch@2", tmp_path / "job@1", "--overwrite")
    assert (tmp_path / "job@1/net/layers.py").read_text() == "WIDTH = 22222\n"
    for run in ("job", "branch"):
        det_lite("gc", run, "--remove", "--yes")
    assert b"WIDTH" not in b"".join(read_files(pathlib.Path(storage)).values())


def test_source_holds_configs_and_neither_secrets_nor_data(storage, project, tmp_path):
    wanted = {
        "configs/base.yaml": "rate: 0.1\neos_token: </s>\n",
        "given.json": '{"depth": 3}',
        "data/reading.py": b"# caf\xe9\r\n",
        "launch.sh": "export HF_TOKEN=$(cat token)\n",
        "requirements.txt": "torch\n",
    }
    unwanted = {
        ".env": "A=UNWANTED",
        "secrets.yaml": "a: UNWANTED",
        "configs/gcp-key.json": '{"a": "UNWANTED"}',
        "configs/robot.json": '{"a": "-----BEGIN PRIVATE KEY-----UNWANTED"}',
        "mine.yaml": "a: UNWANTED",
        "id_rsa": "UNWANTED",
        "local.yaml": "ignored: UNWANTED",
        "rows.json": json.dumps([{"text": "UNWANTED"}]),
        "labels.json": json.dumps({"labels": ["UNWANTED"] * 100}),
        "data/rows.yaml": "text: UNWANTED",
        "table.csv": "UNWANTED",
        "generated.py": "# UNWANTED\n" * 100_000,
        "venv/pyvenv.cfg": "",
        "venv/tool.py": "UNWANTED",
    }
    leaky = {"log.py": 'API_KEY = "UNWANTED-1"\nprint("given-UNWANTED-2")\n', ".gitignore": "local.yaml\n"}
    write_files(project, wanted | unwanted | leaky)
    (project / "launch.sh").chmod(0o755)
    (project / "mine.yaml").chmod(0o600)
    (project / "train.py").chmod(0o644)
    subprocess.run(["git", "init", "-q", project], check=True)
    arguments = ["--config=given.json", "rows.json", "labels.json"]
    run_script(project, "train.py", *arguments, env={"WANDB_API_KEY": "given-UNWANTED-2"})

    result = det_lite("code", "job@latest", tmp_path / "out")

    assert b"UNWANTED" not in b"".join(read_files(pathlib.Path(storage)).values())
    found = read_files(tmp_path / "out")
    assert found.keys() == {*wanted, "train.py", "net/layers.py", "_external/late.py", "log.py"}
    assert all(found[path] == (project / path).read_bytes() for path in wanted)
    assert (tmp_path / "out/launch.sh").stat().st_mode & 0o100
    assert "hidden in log.py" in result.stderr
    assert "rows.json, because it looks like data" in result.stderr


def test_the_script_and_its_modules_come_first_within_the_limit(storage, project, tmp_path):
    write_files(project, {f"a{n}.py": f"# {n}\n" + "#" * 500_000 for n in range(10)})
    run_script(project, "train.py")
    result = det_lite("code", "job", tmp_path / "out")
    found = read_files(tmp_path / "out")
    assert {"train.py", "net/layers.py"} <= found.keys()
    assert sum(map(len, found.values())) <= 4 << 20
    assert "a9.py, because the limit" in result.stderr


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("py", 'password: str = "@@"'),
        ("py", "os.environ['WANDB_API_KEY'] = '@@'"),
        ("py", 'os.environ.get("DB_PASSWORD", "@@")'),
        ("py", 'os.environ.setdefault("HF_TOKEN", "@@")'),
        ("py", 'parser.add_argument("--api-key", type=str, default="@@")'),
        ("py", 'os.getenv("HF_TOKEN") or "@@"'),
        ("py", 'os.putenv("HF_TOKEN", "@@")'),
        ("py", 'API_KEYS = [\n    "@@",\n    "@@",\n]'),
        ("py", 'get(url, auth=("bob", "@@"))'),
        ("py", 'wandb.login(key="@@")'),
        ("py", 'run(["tool", "--password", "@@"])'),
        ("py", 'SECRET = (\n    """@@"""\n)'),
        ("py", 'get("https://host/file?sig=@@", timeout=3)'),
        ("sh", "export AWS_SECRET_ACCESS_KEY=@@\n"),
        ("sh", "tool --api-key @@ --rate 3\n"),
        ("yaml", "db:\n  password: @@  # note\n"),
        ("yaml", "credentials:\n  service: !Text @@\nrate: 0.00000001\n"),
        ("yaml", "api_keys:\n  - @@\nname: long-model-name\n"),
        ("yaml", "secret: |\n  @@\n"),
        ("yaml", "environment_variables:\n  - WANDB_API_KEY=@@\n"),
        ("yaml", "environment_variables:\n  cuda: [A=@@, 'B=@@', C=]\n  cpu:\n  - D=@@  # note\nrate: a=1\n"),
        ("yaml", "\ufeffenvironment:\r\n  environment_variables:\r\n  - >\r\n    A=@@\r\nname: a=1\r\n"),
        ("json", '{"environment": {"environment_variables": ["A=@@"]}}'),
        ("toml", 'api_key = "@@"'),
        ("json", '{"secrets": {"a": "@@"}}'),
    ],
)
def test_only_the_secret_in_a_file_is_hidden(suffix, text):
    path = f"file.{suffix}"
    assert mask_files({path: text.replace("@@", "q7Zx91kLmP02w")}) == {path: text.replace("@@", "********")}


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("py", 'token = os.environ["HF_TOKEN"]\nkey = "input_ids"\npad_token = "<pad>"\ntoken = "the"'),
        ("py", 'url = f"https://{user}:{password}@host/?key={key}"'),
        ("py", 'if not password:\n    """Ask for it."""\nif kind == "password": print("Welcome back")'),
        ("py", 'SECRET_FIELDS = ["password", "client_secret", "HF_TOKEN"]'),
        ("sh", "wandb login --relogin $WANDB_API_KEY\nwandb login --anonymously && python train.py\n"),
        ("py", 'API_KEY_NAME = "WANDB_API_KEY"\ncredentials = "~/.config/gcp.json"'),
        ("py", 'parser.add_argument("--api-key", "-k", help="The service\'s key")'),
        ("yaml", "api_key: ${oc.env:KEY}\npassword: ???\nsecret: null\nmetric_key: validation_loss\n"),
        ("sh", 'tool --api-key "$KEY" --password $(cat file)'),
    ],
)
def test_code_without_secrets_stays_as_it_is(suffix, text):
    assert mask_files({f"file.{suffix}": text}) == {f"file.{suffix}": text}


@pytest.mark.parametrize(
    ("suffix", "text", "secret"),
    [
        ("sbatch", "wandb login @@\n", "0a1b" * 10),
        ("py", 'os.system("wandb login --relogin @@")', "local-" + "0a1b" * 10),
        ("yaml", "password: @@  # note\nrate: 1\n", "correct horse, battery staple"),
    ],
)
def test_a_long_secret_is_hidden_whole(suffix, text, secret):
    path = f"file.{suffix}"
    assert mask_files({path: text.replace("@@", secret)}) == {path: text.replace("@@", "********")}
