"""What our loaders and the trainer callbacks share to make loading repeatable."""
