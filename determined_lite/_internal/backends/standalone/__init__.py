"""The backend that needs no master: the record in storage keeps the run."""
