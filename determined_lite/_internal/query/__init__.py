"""Read-only views of stored runs."""
