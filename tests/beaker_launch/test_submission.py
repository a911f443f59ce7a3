import pytest

from tests.support.processes import run_script

COMMAND = ["--", "python", "train.py"]


def variables(task):
    return {entry["name"]: entry.get("value", {"secret": entry.get("secret")}) for entry in task["envVars"]}


def mounts(task):
    return {entry["mountPath"]: entry["source"] for entry in task["datasets"]}


@pytest.mark.slow
def test_a_mason_command_line_becomes_an_experiment(fake, shared):
    fake.secrets = ["HF_TOKEN", "tester_HF_TOKEN", "other_WANDB_API_KEY", "db"]
    line = (
        "--cluster org/b org/c --cluster org/d --budget org/lab --gpus 2 --image me/cuda "
        "--workspace org/space "
        "--beaker_datasets /models:01ABC /data:me/set --description hello --task_name sweep --priority high "
        "--preemptible --retries 3 --env A=b=c --secret DB=db --mount weka://bucket/sub:/weka "
        "-- python train.py --lr 1 -- python train.py --lr 2 \\-- x"
    )
    env = {"HF_HUB_CACHE": "/cache", "HF_DATASETS_CACHE": ""}
    output = run_script(shared, "-m", "determined_lite", "launch", "beaker", *line.split(), env=env)

    (submission,) = fake.submissions
    spec = submission["spec"]
    assert f"{fake.url}/ex/{submission['id']}" in output
    assert submission["workspace"] == "org--space"
    assert (spec["budget"], spec["description"], spec["retry"]) == (
        "org/lab",
        "hello",
        {"allowedTaskRetries": 3},
    )
    first, second = spec["tasks"]
    assert (first["name"], second["name"]) == ("sweep__0", "sweep__1")
    assert second["arguments"] == ["python", "train.py", "--lr", "2", "--", "x"]
    assert first["constraints"] == {"cluster": ["org/b", "org/c", "org/d"]}
    assert first["context"] == {"priority": "high", "minRuntime": 0, "autoResume": True}
    assert (first["image"], first["resources"]) == ({"beaker": "me/cuda"}, {"gpuCount": 2})
    assert first["result"] == {"path": "/results"}
    assert mounts(first) == {
        str(shared): {"hostPath": str(shared)},
        "/weka": {"weka": "bucket"},
        "/models": {"beaker": "01ABC"},
        "/data": {"beaker": "me/set"},
    }
    given = variables(first)
    assert (given["A"], given["HF_HUB_CACHE"], given["DB"]) == ("b=c", "/cache", {"secret": "db"})
    assert given["HF_TOKEN"] == {"secret": "tester_HF_TOKEN"}
    assert not {"WANDB_API_KEY", "HF_DATASETS_CACHE"} & given.keys()
    assert given["DET_LITE_RUN"] != variables(second)["DET_LITE_RUN"] and given["DET_LITE_RUN"] in output


def test_pure_docker_mode_takes_nothing_from_this_machine_and_a_dry_run_contacts_nothing(fake, dry_run):
    options = ["--pure_docker_mode", "--image", "docker://ubuntu:24.04", "--storage", "s3://bucket/runs"]
    (task,) = dry_run(*options, "--min-runtime", "2h", *COMMAND)["tasks"]
    assert (task["image"], task["datasets"]) == ({"docker": "ubuntu:24.04"}, [])
    assert variables(task).keys() == {"DET_LITE_RUN", "DET_LITE_STORAGE"}
    assert task["context"]["minRuntime"] == 7200 * 10**9
    assert "cd " not in task["command"][2] and "--storage=s3://bucket/runs" in task["command"][2]
    assert fake.calls == []


def test_hooks_bring_their_secrets(fake, launch):
    fake.secrets = ["BEAKER_TOKEN", "SLACK_WEBHOOK_URL"]
    launch("--hook", "beaker", *COMMAND)
    given = variables(fake.submissions[0]["spec"]["tasks"][0])
    assert given["BEAKER_TOKEN"] == {"secret": "BEAKER_TOKEN"} and "SLACK_WEBHOOK_URL" not in given
    assert "beaker" in given["DET_LITE_HOOKS"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "There is no command"),
        (["--"], "There is no command"),
        (["python", "train.py"], "'python' belongs to no option"),
        ([*COMMAND, "--"], "Give the command"),
        (["--budget", "a", "b", *COMMAND], "'b' belongs to no option"),
        (["--beaker_datasets", "/a:1", "models", *COMMAND], "'models' is not a dataset mount"),
        (["--mount", "data:/data", *COMMAND], "is not a mount"),
        (["--mount", "/a:/x", "--mount", "/b:/x/", *COMMAND], "both mounted at /x"),
        (["--storage", "/scratch/runs", *COMMAND], "would vanish"),
        (["--storage", "../../outside", *COMMAND], "would vanish"),
        (["--mount", "/data", "--storage", "/data-two", *COMMAND], "would vanish"),
        (["--mount", "/a", "--beaker_datasets", "/a/b:1", "--storage", "/a/b/c", *COMMAND], "writable mount"),
        (["--pure_docker_mode", *COMMAND], "would vanish"),
        (["--shared-folder", "/elsewhere", *COMMAND], "on none of its mounts"),
        (["--retries", "11", *COMMAND], "from 0 to 10"),
        (
            ["--priority", "asap", *COMMAND],
            "--priority: give low, normal, high, urgent or immediate, not 'asap'.",
        ),
        (["--min_runtime", "60", *COMMAND], "such as 8h"),
        (["--task_name", "two words", *COMMAND], "letters, digits"),
        (["--run", "a/b", *COMMAND], "not a valid run name"),
        (["--env", "NOT_SET_ANYWHERE", *COMMAND], "has no value"),
        (["--env", "WANDB_API_KEY=hunter2", *COMMAND], "looks like a secret"),
        ([*COMMAND, "--api-key", "hunter2"], "looks like a secret"),
        (["--storage", '{"type": "s3", "bucket": "b", "secret_key": "hunter2"}', *COMMAND], "credentials"),
        (["--nodes", "2", "--", "torchrun", "train.py"], "leave torchrun out"),
        ([*COMMAND, "&&", "publish"], "would never run"),
        (["--hook", "slak", *COMMAND], "Did you mean 'slack'"),
    ],
)
def test_usage_errors_come_before_anything_is_sent(fake, launch, words, message):
    err = launch(*words, expect=2).stderr
    assert message in err and "hunter2" not in err
    assert fake.calls == []


def test_the_services_refusals_are_explained(fake, launch, monkeypatch):
    assert (
        "lacks the secret that is named for KEY"
        in launch("--secret", "KEY=absent", *COMMAND, expect=2).stderr
    )
    fake.refusal = (400, "no such budget")
    assert "refused the experiment: [code=400] no such budget" in launch(*COMMAND, expect=1).stderr
    fake.refusal = (500, "oops")
    assert "may have been created" in launch(*COMMAND, expect=1).stderr
    assert fake.calls.count("POST") == 2
    monkeypatch.setenv("BEAKER_TOKEN", "an-expired-token")
    err = launch(*COMMAND, expect=1).stderr
    assert "UNAUTHENTICATED" in err and "an-expired-token" not in err
    assert fake.submissions == []


SITE = """\
cluster: [org/a, org/b]
image: org/image
budget: 007
gpus: 8
pure-docker-mode: yes
mount: /data
storage: /data/runs
env: {DEBUG: no, RATE: 1.10, MOVED: value}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_options_override_the_sites_file(dry_run, tmp_path, encoding):
    (tmp_path / "site.yaml").write_bytes(SITE.replace("\n", "\r\n").encode(encoding))
    options = ["--gpus", 0, "--cluster", "org/c", "--mount", "/host:/more", "--secret", "MOVED"]
    spec = dry_run("--config", tmp_path / "site.yaml", *options, *COMMAND)
    (task,) = spec["tasks"]
    assert (spec["budget"], task["resources"]["gpuCount"], task["constraints"]["cluster"]) == (
        "007",
        0,
        ["org/c"],
    )
    assert mounts(task) == {"/data": {"hostPath": "/data"}, "/more": {"hostPath": "/host"}}
    given = variables(task)
    assert (given["DEBUG"], given["RATE"], given["MOVED"]) == ("no", "1.10", {"secret": "MOVED"})
    assert given["DET_LITE_STORAGE"] == "/data/runs" and "--storage" not in task["command"][2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image: a\nbugdet: b", "line 2: there is no setting 'bugdet'. Did you mean 'budget'?"),
        ("gpus: many", "line 1: gpus: give a whole number"),
        ("gpus: true", "gpus: give a whole number from 0 to 1024, not 'true'."),
        ("supervise: maybe", "supervise: give true or false, not 'maybe'."),
        ("shared-memory: lots", "shared-memory: give a size such as 10GiB, not 'lots'."),
        ("storage: {secret_key: hunter2}", "storage: give one word or line of text.\n"),
        ("secret: {KEY: 'a b'}", "give KEY the name of a secret in the workspace"),
        ("cluster: org/a, org/b", "without spaces or commas"),
        ("- a list", "holds no `key: value` lines"),
        ("# nothing yet", "Give --cluster"),
        ("cluster: a\nimage: b\npure_docker_mode: true", "No storage is set"),
        (None, "does not exist"),
    ],
)
def test_a_bad_site_file_is_explained(launch, tmp_path, monkeypatch, text, message):
    if text is not None:
        (tmp_path / "site.yaml").write_text(text)
    monkeypatch.setenv("DET_LITE_BEAKER_CONFIG", str(tmp_path / "site.yaml"))
    assert message in launch(*COMMAND, expect=2).stderr


def test_other_datasets_make_another_run(dry_run):
    specs = [dry_run("--beaker_datasets", f"/model:{dataset}", *COMMAND) for dataset in "ABA"]
    first, other, again = (variables(spec["tasks"][0])["DET_LITE_RUN"] for spec in specs)
    assert first == again != other


def test_a_missing_or_broken_beaker_config_is_named_and_not_quoted(fake, launch, tmp_path, monkeypatch):
    config = tmp_path / "other.yml"
    monkeypatch.setenv("BEAKER_CONFIG", str(config))
    assert "other.yml, which does not exist" in launch(*COMMAND, expect=2).stderr
    config.write_text('user_token: "hunter2\n')
    err = launch(*COMMAND, expect=2).stderr
    assert "is not a Beaker config file" in err and "hunter2" not in err
    assert fake.calls == []
