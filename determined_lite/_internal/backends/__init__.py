"""What a Context talks to."""
