"""`det-lite launch kubernetes`: from options to manifests, and from those to a running Job."""
