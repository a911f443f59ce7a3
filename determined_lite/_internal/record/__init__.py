"""The stored format of runs: logs, manifests, metric history and output."""
