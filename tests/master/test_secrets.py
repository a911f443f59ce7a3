"""A master is sent no secret, whichever call carries it."""

import pytest

from determined_lite import core

OF_MASTER, OF_SCRIPT, OF_VARIABLE = SECRETS = (
    "Qm7-from-the-master",
    "Zx4-from-the-script",
    "Kd9-from-a-variable",
)


def test_no_secret_reaches_the_master_or_its_storage(fake_master, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", OF_VARIABLE)
    fake_master.hparams["api_key"] = OF_MASTER
    text = " ".join(SECRETS)
    with (
        pytest.raises(RuntimeError),
        fake_master.task(),
        core.init(hparams={"hf_token": OF_SCRIPT}) as ctx,
    ):
        assert ctx.hparams == {"api_key": OF_MASTER, "hf_token": OF_SCRIPT}
        ctx.train.report_training_metrics(1, {"note": text}, batch_metrics=[{"note": text}])
        ctx.train.report_validation_metrics(1, {"loss": 1, "nested": {"notes": [text]}})
        ctx.train.report_metrics("samples", 1, {text: 1})
        ctx.train.set_status(text)
        ctx.train.set_metadata({"config": ctx.hparams, "note": text})
        ctx.alert(text, text)
        with ctx.checkpoint.store_path({"steps_completed": 1, "note": text}) as (path, _):
            (path / "weights").write_text("w")
        ctx.checkpoint.save({"progress": {}}, 2, metadata={"note": text}).wait()
        raise RuntimeError(text)
    sent = repr([request.body for request in fake_master.requests])
    stored = repr([path.read_bytes() for path in fake_master.storage.rglob("*") if path.is_file()])
    assert sent.count("******** ******** ********") == 10
    assert [secret for secret in SECRETS if secret in sent + stored] == []
