"""Where checkpoints live: folders and buckets."""
