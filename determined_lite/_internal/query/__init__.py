"""Stored runs as other processes see them. Python's API and the commands are thin layers on this."""
