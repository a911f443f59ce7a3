import pytest

from determined_lite import _secrets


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
        (["--max-tokens", "5", "--eos-token", "</s>"], ["--max-tokens", "5", "--eos-token", "</s>"]),
    ],
)
def test_secrets_in_a_command_line_are_masked_and_the_rest_is_unchanged(given, shown):
    assert _secrets.mask_arguments(given) == [word.replace("*", _secrets.MASK) for word in shown]
