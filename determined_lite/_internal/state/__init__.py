"""Training state to files and back: safetensors for tensors, JSON for the rest."""
