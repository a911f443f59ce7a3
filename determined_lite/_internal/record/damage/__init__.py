"""Reads what is left of a damaged log, and rebuilds its state."""
