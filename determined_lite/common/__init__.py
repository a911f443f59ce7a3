"""Determined's module paths, as aliases of ours."""

from determined_lite.common import api as api, storage as storage
