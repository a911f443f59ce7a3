"""The server of `det-lite ui`. `static/` is built from `ui/` at the top of the repository."""
