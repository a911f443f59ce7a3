"""Reads a metric history at any length. It imports msgspec, so it is itself imported on first use."""
