"""Importing this module as `determined` puts determined_lite in its place."""

from determined_lite._internal.launch import aliasing as _aliasing

if __name__ == "determined":
    _aliasing.install()
