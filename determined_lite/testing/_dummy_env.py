"""A trial description that needs no cluster."""

from determined_lite._internal.util.env_context import EnvContext, ExperimentConfig


def get_dummy_env() -> EnvContext:
    """A fresh `EnvContext` for trial "1" of experiment "1" on the cluster "uuid-123"."""
    return EnvContext(
        det_cluster_id="uuid-123",
        det_experiment_id="1",
        det_trial_id="1",
        det_agent_id="1",
        trial_run_id=1,
        managed_training=True,
        hparams={"global_batch_size": 1},
        experiment_config=ExperimentConfig(resources={"slots_per_trial": 1, "native_parallel": False}),
    )
