"""How the ranks of one job talk to each other."""
