"""TensorBoard files: writing metrics to them, and keeping them in checkpoint storage."""
