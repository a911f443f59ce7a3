import logging
import random
import re

import pytest

from determined_lite import hooks
from determined_lite._internal.hooks import slack_text
from tests.hooks.support import save, with_long_timeout
from tests.support.offline import NOWHERE
from tests.support.processes import wait_until


def test_all_tells_the_story_and_merges_a_burst(init, slack, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with init(hooks=[with_long_timeout(hooks.Slack(notifications="all"))]) as ctx:
        wait_until(lambda: slack.messages)
        for step in range(1, 6):
            ctx.train.report_training_metrics(step * 1000, {"loss": 1.0})
            ctx.train.report_progress(step / 5, epoch=step / 2, tokens=step * 10**6)
            uuid = save(ctx, step * 1000)
    assert slack.messages == [
        "Run `lm`\nStarted\nSlurm job `77`",
        "Run `lm`\n"
        "Completed epoch 2 at step 4,000, 4,000,000 tokens\n"
        f"Saved 5 checkpoints, the last at step 5,000, epoch 2.5, 5,000,000 tokens: `{uuid}`\n"
        ":white_check_mark: Completed at step 5,000, epoch 2.5, 5,000,000 tokens\n"
        "Slurm job `77`",
    ]
    with pytest.raises(KeyboardInterrupt), init(hooks=[with_long_timeout(hooks.Slack("big one", "all"))]):
        raise KeyboardInterrupt
    assert "Run `big one`, attempt 2\nResumed at step 5,000" in slack.text
    assert "Cancelled at step 5,000: Ctrl-C was pressed" in slack.text


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({}, ["Completed", "Alert (error)", "Failed"]),
        ({"notifications": "failure_only"}, ["Alert (error)", "Failed"]),
        ({"notifications": "none"}, []),
        ({"notifications": "all", "enabled": False}, []),
    ],
)
def test_levels(init, slack, settings, told):
    hook = with_long_timeout(hooks.Slack(**settings))
    with init(hooks=[hook]) as ctx:
        ctx.alert("fine")
        save(ctx, 1)
    with pytest.raises(OSError), init(hooks=[hook]) as ctx:
        ctx.alert("NaN", level="error")
        raise OSError
    assert re.findall(r"Started|Resumed|Saved|Completed|Alert \(\w+\)|Failed", slack.text) == told


def test_only_a_hook_that_would_post_needs_a_url(init):
    with init(hooks=[hooks.Slack(notifications="none"), hooks.Slack(enabled=False)]):
        pass
    with pytest.raises(ValueError, match="not a web address") as caught:
        init(hooks=[hooks.Slack(webhook_url="T000/B000/very-secret")])
    assert "secret" not in str(caught.value)


def test_a_failure_shows_its_type_and_stays_text(init, slack):
    lines = "\n".join(f"line {number}" for number in range(100))
    with pytest.raises(ValueError), init(hooks=[with_long_timeout(hooks.Slack("<@U1> `x`"))]):
        raise ValueError(f"<!channel> & {slack.url}\n{lines}\n``` <!here>")
    [message] = slack.messages
    assert "Failed: `ValueError: &lt;!channel&gt; &amp; ********`" in message
    assert "<" not in message
    assert slack.SECRET not in message
    assert len(message.split("```")[1].strip().splitlines()) == 30
    assert message.count("```") == 2


def test_any_text_gives_a_safe_message_within_the_limit():
    generator = random.Random(0)
    at = hooks.Position(0, 10**12, 0.5, 3, 10**15)

    def text():
        pieces = ["<!channel>", "&", "`", "```", "\n", ">", "word ", "é"]
        return "".join(generator.choices(pieces, k=generator.choice([1, 30, 3000])))

    for _ in range(60):
        events = [hooks.Start(at, "id"), hooks.Checkpoint(at, "id", 1, {}), at]
        events += [hooks.Alert(at, text(), text(), "warn") for _ in range(generator.randrange(7))]
        events += [hooks.End(at, "failed", text(), None, text())] * generator.randrange(2)
        message = slack_text.compose(text(), 2, events, {"W&B": hooks.Link("https://w/r?a=1&b=|>", "r")})
        body, link = message.rsplit("\n", 1)
        assert link == "<https://w/r?a=1&amp;b=%7C&gt;|W&amp;B>"
        assert len(message) < 4000
        assert not re.search(r"[<>]|&(?!amp;|lt;|gt;)", body)
        assert body.count("```") in (0, 2)


def test_429_and_server_errors_are_waited_out(init, slack):
    slack.replies = [(500, "rollup_error"), (429, "rate_limited", ("Retry-After", "1"))]
    with init(hooks=[with_long_timeout(hooks.Slack())]):
        pass
    assert len(slack.messages) == 1
    assert slack.arrivals[2] - slack.arrivals[1] >= 1


@pytest.mark.parametrize("reply", [(404, "channel_not_found"), (302, "moved", ("Location", "/elsewhere"))])
def test_a_refusal_is_logged_and_not_repeated(init, slack, caplog, reply):
    slack.replies = [reply]
    with init(hooks=[with_long_timeout(hooks.Slack())]):
        pass
    assert len(slack.arrivals) == 1
    assert f"Slack refused a message: {reply[0]} {reply[1]}" in caplog.text


@pytest.mark.parametrize("fault", ["hangs", "refuses", "limits"])
def test_a_dead_webhook_does_not_hold_the_exit_or_reach_the_log(init, slack, caplog, storage, fault):
    caplog.set_level(logging.DEBUG)
    if fault == "hangs":
        slack.answering.clear()
    slack.replies = [(429, "rate_limited", ("Retry-After", "3600"))]
    hook = hooks.Slack(webhook_url=f"http://{NOWHERE}{slack.SECRET}" if fault == "refuses" else None)
    hook.exit_timeout = 1
    with init(hooks=[hook]):
        pass
    wait_until(lambda: "Slack could not be told" in caplog.text)
    assert "very-secret" not in caplog.text
    assert not any(b"very-secret" in path.read_bytes() for path in storage.rglob("*.json"))


def test_a_webhook_in_the_environment_is_not_used_unasked(init, slack):
    with init() as ctx:
        ctx.alert("nobody listens")
    assert slack.arrivals == []
