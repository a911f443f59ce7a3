def test_a_webhook_in_the_environment_is_not_used_unasked(init, slack):
    with init() as ctx:
        ctx.alert("nobody listens")
    assert slack.arrivals == []
