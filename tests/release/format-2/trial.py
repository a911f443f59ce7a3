from determined_lite import core

with core.init() as ctx:
    ctx.train.report_validation_metrics(1, {"loss": ctx.hparams["x"]})
    with ctx.checkpoint.store_path({"steps_completed": 1}):
        pass
