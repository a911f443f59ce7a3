"""The append-only log: its encoding, its entries, and their replay."""
