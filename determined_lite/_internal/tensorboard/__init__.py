"""Writing TensorBoard's event files, and keeping them in storage."""
