"""Requests to stop, and errors that background threads leave for the training thread."""
