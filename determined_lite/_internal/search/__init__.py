"""Experiment files, and searches whose state is a log. A trial never imports the modules that parse files."""
