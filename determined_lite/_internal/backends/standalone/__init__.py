"""The backend that needs no master. It records the run in storage."""
