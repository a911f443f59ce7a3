"""The implementations of `ObjectStore`."""
