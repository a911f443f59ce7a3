"""Images, text, tables and histograms: copying, encoding and storing them."""
