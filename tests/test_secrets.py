import pytest

from determined_lite._internal.util import secrets


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (["--api-key", "k", "--lr", "1"], ["--api-key", "*", "--lr", "1"]),
        (["--hf-token=k", "db.password=two words"], ["--hf-token=*", "db.password=*"]),
        (
            ["sh", "-c", "python t.py  --password 'a b' --n 2"],
            ["sh", "-c", "python t.py  --password * --n 2"],
        ),
        (["--data", "https://me:k@host/x?a=1&sig=k"], ["--data", "https://*@host/x?a=1&sig=*"]),
        (["https://hooks.slack.com/services/T/B/k"], ["https://hooks.slack.com/*"]),
        (["logger.token=k", "+token=k", "--wandb_key=k"], ["logger.token=*", "+token=*", "--wandb_key=*"]),
        (['--set={"api_key": "k", "a": "b"}'], ['--set={"api_key": "*", "a": "b"}']),
        (["postgres://me:k@k@host/x"], ["postgres://*@host/x"]),
        (["--max-tokens", "5", "--eos-token", "</s>"], ["--max-tokens", "5", "--eos-token", "</s>"]),
    ],
)
def test_secrets_in_a_command_line_are_masked_and_the_rest_is_unchanged(given, shown):
    assert secrets.mask_arguments(given) == [word.replace("*", secrets.MASK) for word in shown]


def test_all_under_a_section_of_secrets_is_masked():
    masked = secrets.mask({"secrets": {"service": {"a": "k"}}, "model": {"key": "x"}})
    assert masked == {"secrets": {"service": {"a": secrets.MASK}}, "model": {"key": "x"}}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("huggingface_token", "k"),
        ("mlflow_tracking_token", "made-up-secret-0001"),
        ("anthropic_key", "k"),
        ("vendor_key", "Zq81xT0pLm42"),
        ("db_pass", "k"),
        ("smtp_pass", "m4d3Up!pw"),
        ("login", "hf_" + "madeUp" * 6),
        ("login", "sk-proj-" + "madeUp" * 6),
    ],
)
def test_a_credential_is_recognised_by_its_name_or_its_look(name, value):
    assert secrets.mask({name: value}) == {name: secrets.MASK}


def test_values_that_only_have_a_secrets_name_stay_readable():
    settings = {
        "eos_token": "<|end_of_the_whole_text|>",
        "user_token": "[INST]",
        "token": "<pad>",
        "sort_key": "sequence_length_descending",
        "image_key": "observation.images.cam_high",
        "score_key": "eval/accuracy_top1",
        "cache_key": "a8f3b2c9d1e07745",
        "forward_pass": "fused",
        "bypass": "every-second-residual-block",
        "data": "abfss://english@lab.example/train?sort_key=length",
        "model": "sk-learn-random-forest-baseline",
        "split": "hf_datasets_validation_split",
    }
    assert secrets.mask(settings) == settings


def test_a_masked_text_stands_for_any_secret_but_not_for_other_words():
    stored = f"train --password {secrets.MASK} --lr 1"
    assert secrets.alike(stored, "train --password k --lr 1")
    assert not secrets.alike(stored, f"train --password {secrets.MASK} --seed 2 --lr 1")
    assert not secrets.alike(f"https://h/?sig={secrets.MASK}", f"https://h/?sig={secrets.MASK}&part=2")
