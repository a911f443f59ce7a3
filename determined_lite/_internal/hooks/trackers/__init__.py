"""The hooks for W&B and Comet."""
