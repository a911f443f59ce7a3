"""Determined's path to the errors of talking to a master."""

from determined_lite.common.api import errors as errors
