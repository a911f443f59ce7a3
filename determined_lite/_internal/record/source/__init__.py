"""The source and config files that each attempt stores."""
