"""The commands that look at runs, compare them and annotate them."""
