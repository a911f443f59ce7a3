"""The durable record of runs: logs, manifests, metric history and retention."""
