"""What a torch training loop depends on, and `state_dict()` leaves out or would overwrite."""
