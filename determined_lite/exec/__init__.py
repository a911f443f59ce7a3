"""Programs that Determined runs as modules."""
