"""Experiment files, and searches that live in a log. Only `det-lite` imports the modules that read files."""
