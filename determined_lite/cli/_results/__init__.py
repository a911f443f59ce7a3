"""The commands that take results out of a storage."""
