"""Starting training commands, on this machine or through a scheduler."""
