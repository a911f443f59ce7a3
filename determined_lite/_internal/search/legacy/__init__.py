"""The parts of an experiment file that serve Trial classes, and the spellings of older releases."""
