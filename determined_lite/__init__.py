"""Determined's Core API with no master needed."""
