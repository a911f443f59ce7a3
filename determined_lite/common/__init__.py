"""Determined's module paths, as aliases of ours."""
