import json
import pathlib
import subprocess
import sys

import jsonschema
import pytest
from ruamel.yaml import YAML

import determined_lite._internal.search
from determined_lite._internal.search.errors import BadExperiment
from determined_lite._internal.search.loading import load_experiment
from tests.search.support import load_text

CLEAN = """\
name: café
entrypoint: python train.py
searcher:
  name: random
  metric: accuracy
  smaller_is_better: false
  max_trials: 1000
hyperparameters:
  lr: 0.001
  augment: true
  decay:
    type: double
    minval: 0.00001
    maxval: 500.0
"""
SINGLE = "entrypoint: python train.py\nsearcher: {name: single, metric: loss}\n"

SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "exponents": CLEAN.replace("0.001", "1e-3").replace("0.00001", "1E-5").replace("500.0", ".5e3").encode(),
    "a count as an exponent": CLEAN.replace("1000", "1e3").encode(),
    "yes and no": CLEAN.replace("true", "yes").replace("false", "No").encode(),
    "Python's booleans": CLEAN.replace("true", "True").replace("false", "False").encode(),
    "document markers": f"%YAML 1.1\n---\n{CLEAN}...\n---\n".encode(),
    "nulls": f"{CLEAN}max_restarts: null\nresources:\ndata: ~\n".encode(),
    "anchors": (
        "shared: &range {type: double, minval: 0.00001, maxval: 3}\n"
        + CLEAN.replace("    type: double\n    minval: 0.00001\n", "    <<: *range\n")
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_equal_the_clean_one(tmp_path, form):
    (tmp_path / "saved.yaml").write_bytes(SAVED[form])
    saved, clean = load_experiment(tmp_path / "saved.yaml"), load_text(tmp_path, CLEAN)
    assert repr(saved.config.model_dump()) == repr(clean.config.model_dump())


def test_another_encoding_is_refused_and_not_guessed(tmp_path):
    (tmp_path / "saved.yaml").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(BadExperiment, match="Save it as UTF-8"):
        load_experiment(tmp_path / "saved.yaml")


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(tmp_path):
    data = "data: {a: &a {x: 1, y: 1}, b: &b {<<: *a, y: 2, z: 2}, c: {x: 3, <<: [*a, *b]}}"
    assert load_text(tmp_path, SINGLE + data).config.data["c"] == {"x": 3, "y": 1, "z": 2}


def test_defaults_are_determineds(tmp_path):
    file = load_text(tmp_path, SINGLE)
    config, storage = file.config, file.config.checkpoint_storage
    assert (config.max_restarts, config.resources.slots_per_trial) == (5, 1)
    assert (storage.save_experiment_best, storage.save_trial_best, storage.save_trial_latest) == (0, 1, 1)
    assert config.searcher.smaller_is_better and config.searcher.max_concurrent_trials == 16
    assert file.name == f"{tmp_path.name}-experiment"


def test_text_stays_text(tmp_path):
    file = load_text(
        tmp_path,
        """
        name: 1.10
        entrypoint: [python, train.py, --lr, 1e-3, yes]
        searcher: {name: grid, metric: no}
        checkpoint_storage: {type: s3, bucket: b, prefix: 007}
        hyperparameters:
          quoted: "1e-3"
          tagged: !!str 1e-3
          date: 2024-01-02
          on: 'no'
          precision: {type: categorical, vals: [no, fp16]}
          flag: {type: categorical, vals: [no, yes]}
          lr: {type: categorical, vals: [1e-3]}
        """,
    )
    assert (file.name, file.config.searcher.metric) == ("1.10", "no")
    assert file.config.entrypoint[-2:] == ["1e-3", "yes"]
    assert file.config.checkpoint_storage.prefix == "007"
    texts = {"quoted": "1e-3", "tagged": "1e-3", "date": "2024-01-02", "on": "no", "precision": "no"}
    assert file.space.hparams([0, 0, 0]) == {**texts, "flag": False, "lr": 0.001}


@pytest.mark.parametrize(
    "value",
    [
        "[16,32,64]",
        "[0.1, auto, null, '10k', 1_000]",
        "[None, relu, 3x3]",
        "0,1",
        "'0,001'",
        "{min: 0, max: 1, other: }",
        "{type: log, base: 2, minval: 4, maxval: 10}",
        "{type: log, base: 10, minval: 0.5, maxval: 2}",
        "{type: log, base: 10, minval: 18, maxval: 21}",
    ],
)
def test_what_only_resembles_a_slip_is_accepted(tmp_path, value):
    file = load_text(tmp_path, f"{SINGLE}hyperparameters:\n  beta1: {value}", "hyperparameters.beta2=0.9")
    assert list(file.config.hyperparameters) == ["beta1", "beta2"]


def test_a_grid_over_a_plain_list_is_refused(tmp_path):
    with pytest.raises(BadExperiment, match=r"line 3: hyperparameters.lr is a constant"):
        load_text(tmp_path, SINGLE + "hyperparameters: {lr: [0.1, 0.01]}", "searcher.name=grid")


def test_overrides_set_replace_and_create(tmp_path):
    overrides = ["hyperparameters.lr=1e-4", "hyperparameters.decay=null", "data.a.b=[1, x=y]", "name=12"]
    file = load_text(tmp_path, CLEAN, *overrides)
    assert file.space.hparams([]) == {"lr": 0.0001, "augment": True, "decay": None}
    assert (file.config.data, file.name) == ({"a": {"b": [1, "x=y"]}}, "12")


def test_an_override_leaves_other_uses_of_an_anchor_alone(tmp_path):
    file = load_text(tmp_path, SINGLE + "data: {a: &a {n: 1}, b: *a}", "data.a.n=2")
    assert file.config.data == {"a": {"n": 2}, "b": {"n": 1}}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("searcher.max_trial=3", "--config searcher.max_trial: .* Did you mean 'max_trials'"),
        ("searcher.max_trials=many", "--config searcher.max_trials: .* a whole number, not 'many'"),
        ("hyperparameters.agument=no", "Did you mean 'augment'"),
        ("max_restarts", "key.path=value"),
        ("name.first=x", "name has no keys"),
        ("data={", "--config data: this is not valid YAML"),
    ],
)
def test_bad_overrides(tmp_path, override, message):
    with pytest.raises(BadExperiment, match=message):
        load_text(tmp_path, CLEAN, override)


def test_cluster_keys_are_listed(tmp_path):
    cluster = "bind_mounts: []\nresources: {resource_pool: a}\nenvironment: {image: b}\nlabels: null\n"
    file = load_text(tmp_path, SINGLE + cluster, "searcher.max_trials=3")
    assert sorted(file.ignored) == [
        "bind_mounts",
        "environment.image",
        "resources.resource_pool",
        "searcher.max_trials",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("searcher:", "sercher:", "line 3: sercher is not a known key. Did you mean 'searcher'"),
        ("  max_trials", "  max_trails", "line 7: searcher.max_trails .* Did you mean 'max_trials'"),
        ("  max_trials: 1000\n", "", "line 3: searcher.max_trials is missing, and random needs it"),
        ("minval", "minvalue", "line 13: hyperparameters.decay.minvalue .* Did you mean 'minval'"),
        ("name: café", "bind_mount: []", "line 1: .* Did you mean 'bind_mounts'"),
        ("name: random", "name: adaptive", "line 4: .* Did you mean 'adaptive_asha'"),
        ("name: random", "name: adaptive_asha", "searcher.time_metric is missing"),
        ("name: random", "name: grid", "line 11: hyperparameters.decay.count is missing"),
        ("type: double", "type: float", "line 12: .* Did you mean 'double'"),
        ("type: double", "type: [a]", "line 12: .* is not a type of hyperparameter"),
        ("type: double", "typ: double", "line 11: hyperparameters.decay looks like a range"),
        ("type: double", "type: log", "hyperparameters.decay.base is missing"),
        ("type: double", "type: log\n    base: 10", "line 15: .*maxval is an exponent"),
        ("type: double", "type: int", "line 13: .* should be a whole number"),
        ("500.0", "0.00001", "line 13: .* must be below maxval"),
        ("500.0", ".inf", "line 14: .* finite"),
        ("1000", "true", "line 7: .* should be a number, not true"),
        ("1000", "0", "line 7: .* greater than or equal to 1"),
        ("1000", "1,000", "line 7: .* not '1,000'"),
        ("  smaller_is_better: false\n", "", "line 5: searcher.metric looks like a score"),
        ("0.001", "{type: log, base: 10, minval: 1e-5, maxval: 0.1}", "line 9: .* -5 and maxval: -1"),
        ("0.001", "{type: log, base: 2, minval: 16, maxval: 256}", "line 9: .* 4 and maxval: 8"),
        ("0.001", "{type: log, base: 1, minval: -3, maxval: 0}", "line 9: .*base is 1"),
        ("0.001", "{type:log, base:10, minval:-4, maxval:-1}", "line 9: .* a space after the colon"),
        ("0.001", "\n    type:const\n    val:1", "line 10: put a space after each colon"),
        ("0.001", "\n  type: categorical\n  vals: [1, 2]", "line 10: .* Indent it"),
        ("0.001", "{16, 32}", "line 9: .* lists between"),
        ("0.001", "{values: [16, 32]}", "line 9: .* another tool's format"),
        ("0.001", "0,001", "line 9: write numbers without commas"),
        ("0.001", "1e\u22123", "line 9: write a minus sign"),
        ("0.001", "010", "line 9: a whole number begins with 0"),
        ("0.001", "{type: categorical, vals: [1,000]}", "line 9: .* without commas"),
        ("0.001", "{type: categorical, vals: [1,500, 2,500]}", "line 9: only some commas"),
        ("0.001", "{type: categorical, vals: [0,1, 0,5]}", "line 9: only some commas"),
        ("0.001", "{type: categorical, vals: [0.1 0.5]}", "line 9: put a comma"),
        ("0.001", "{type: categorical, vals: [0.1; 0.5]}", "line 9: put a comma"),
        ("0.001", "{type: categorical, vals: [None, 0.5]}", "line 9: .* as null"),
        ("0.001", "{type: categorical, vals: [500, 10k]}", "line 9: .* is not a number"),
        ("false", "maybe", "line 6: .* true or false"),
        ("  augment: true", "  lr: 2", "line 10: 'lr' is set twice"),
        ("  augment: true", "  <<: {a: 1}\n  lr: 2", "line 11: 'lr' is set twice"),
        ("  augment: true", "  <<: 3", "line 10: .* for merging"),
        ("  max_trials: 1000", "  <<:\n    max_trials: 0", "line 8: .* greater than or equal to 1"),
        ("    minval", "  \xa0\xa0minval", "line 13: replace the no-break spaces"),
        ("lr: ", "lr: \xa0", "line 9: replace the no-break spaces"),
        ("0.001", "!!set {a}", "line 9: the tag"),
        ("  metric", "\tmetric", "line 5: .* not tabs"),
        ("0.001", "{{ lr }}", "line 9: .* template"),
        ("0.001", "!!python/object/apply:os.getcwd []", "line 9: the tag"),
        ("0.001", "*nowhere", "line 9: .* undefined alias"),
        ("0.001", "&a [*a]", "line 9: an alias contains itself"),
        ("python train.py", "model_def:MyTrial", "line 3: searcher.max_length is missing, and a Trial class"),
        ("python train.py", "{a: b}", "line 2: entrypoint should be a command"),
        ("max_trials: 1000", "max_trials: 1\n  source_trial_id: 4", "line 8: .* source_checkpoint_uuid"),
        (
            "max_trials: 1000",
            "max_trials: 1\n  max_length: {epochs: 1, batches: 2}",
            "line 8: .* exactly one",
        ),
        ("name: café", "name: a\n---", "line 3: a second document"),
        ("name: café", "checkpoint_storage: ftp://x/y", "line 1: .* Unknown storage scheme"),
        ("name: café", "checkpoint_storage: {type: s3}", "line 1: .* needs 'bucket'"),
        ("name: café", "checkpoint_storage: {bucket: b}", "line 1: .* 'type'"),
        ("python train.py", "python\xa0train.py", "line 2: entrypoint has a no-break space"),
        (CLEAN, f"```yaml\n{CLEAN}```", "line 1: .* Markdown"),
        (CLEAN, "# nothing\n", "is empty"),
        (CLEAN, "- a\n", "holds no `key: value` lines"),
    ],
)
def test_mistakes_are_named_with_their_line(tmp_path, old, new, message):
    with pytest.raises(BadExperiment, match=message):
        load_text(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize(
    "line",
    [
        "environment: {environment_variables: [KEY hunter2]}",
        "environment: {environment_variables: [{KEY: hunter2}]}",
        "checkpoint_storage: {type: s3, bucket: b, secret_key: [hunter2]}",
        "checkpoint_storage: {type: s3, secret_key: hunter2 bucket: b",
        "checkpoint_storage: {type: s3, bucket: b, secret_key: hunter2, secret_key: hunter2}",
    ],
)
def test_errors_quote_no_secret(tmp_path, line):
    with pytest.raises(BadExperiment, match="line 3") as caught:
        load_text(tmp_path, SINGLE + line)
    assert "hunter2" not in str(caught.value)


def _bomb(first, pattern):
    levels = (f"  l{n}: &l{n} " + pattern % ", ".join([f"*l{n - 1}"] * 9) for n in range(1, 12))
    return f"data:\n  l0: &l0 {first}\n" + "\n".join(levels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 300_000, "larger than 256 KiB"),
        (_bomb("[a]", "[%s]"), "aliases written out"),
        (_bomb("{}", "{<<: [%s]}"), "aliases written out"),
        (f"data: {{a: &a {'x' * 100_000}, b: [{'*a, ' * 100}]}}", "aliases written out"),
        ("data: " + "[" * 100_000, "levels deep"),
        ("data: " + "[a, " * 50_000, "levels deep"),
    ],
    ids=["size", "aliases", "merges", "long aliases", "brackets", "lists"],
)
def test_oversized_input_is_refused(tmp_path, text, message):
    with pytest.raises(BadExperiment, match=message):
        load_text(tmp_path, SINGLE + text)


def test_an_anchor_hides_no_misspelt_key(tmp_path):
    text = "entrypoint: a\nsearcher: {name: single, metric: loss}\nKEY: &shared {lr: 1}\ndata: *shared"
    with pytest.raises(BadExperiment, match=r"line 3: .*Did you mean 'hyperparameters'"):
        load_text(tmp_path, text.replace("KEY", "hyperparamters"))
    for own in ("defaults", "_hyperparameters"):
        assert load_text(tmp_path, text.replace("KEY", own)).config.data == {"lr": 1}


def test_a_huge_grid_is_refused(tmp_path):
    ranges = [f"hyperparameters.{name}={{type: double, minval: 0, maxval: 1, count: 1e9}}" for name in "abc"]
    with pytest.raises(BadExperiment, match="grid of over 100,000 points"):
        load_text(tmp_path, SINGLE, "searcher.name=grid", *ranges)


def test_storage_comes_from_the_flag_then_the_file_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("DET_LITE_STORAGE", "/from/environment")
    assert load_text(tmp_path, SINGLE + "checkpoint_storage: {save_trial_best: 2}").open_store().url == (
        "/from/environment"
    )
    file = load_text(
        tmp_path, SINGLE + "checkpoint_storage: {type: shared_fs, host_path: /a, storage_path: b}"
    )
    assert (file.open_store().url, file.open_store("/flag").url) == ("/a/b", "/flag")
    assert load_text(tmp_path, SINGLE + "checkpoint_storage: runs").open_store().url == str(tmp_path / "runs")


def test_the_published_schema_is_current_and_agrees_with_the_loader():
    package = pathlib.Path(determined_lite._internal.search.__file__).parent
    schema = json.loads((package / "experiment.schema.json").read_text())
    printed = subprocess.check_output([sys.executable, "-m", "determined_lite", "experiment-schema"])
    assert schema == json.loads(printed), "print a new one with: det-lite experiment-schema"
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    read = YAML(typ="safe").load
    assert is_valid(read(CLEAN + "  deep: {er: [1]}\nbind_mounts: []\ncheckpoint_storage: runs\ndata: null"))
    for old, new in [("max_trials", "max_trails"), ("minval", "min"), ("1000", "0"), ("random", "best")]:
        assert not is_valid(read(CLEAN.replace(old, new))), new


def test_a_trial_imports_no_parser():
    modules = "determined_lite.core, determined_lite._internal.backends.standalone.search_trial"
    check = f"import sys, {modules}; print([n for n in ('pydantic', 'ruamel', 'optuna') if n in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"
