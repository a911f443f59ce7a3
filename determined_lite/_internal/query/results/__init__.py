"""Loading and exporting what `save()` stored, outside any run."""
