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
