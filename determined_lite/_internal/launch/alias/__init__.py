"""A job that runs `--as-determined` has this folder first on its PYTHONPATH. Keep other modules out."""
