"""Helpers that know nothing about runs, storage or ranks."""
