"""The names of the top-level package that are imported on first use."""

from determined_lite._internal.query.experiments import open_experiment as open_experiment
from determined_lite._internal.query.media import list_media as list_media
from determined_lite._internal.query.results.loading import load as load
from determined_lite._internal.query.runs import Run as Run, list_runs as list_runs, open_run as open_run
from determined_lite._internal.util.env_context import EnvContext as EnvContext
from determined_lite._internal.util.importing import import_from_path as import_from_path
from determined_lite._internal.util.trial_context import TrialContext as TrialContext
from determined_lite.info import (
    ClusterInfo as ClusterInfo,
    TrialInfo as TrialInfo,
    get_cluster_info as get_cluster_info,
)
