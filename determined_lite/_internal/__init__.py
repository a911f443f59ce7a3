"""The machinery behind the public modules. Nothing here is covered by the compatibility promise."""
