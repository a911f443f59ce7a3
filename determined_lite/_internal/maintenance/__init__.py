"""Work on stored runs from outside: garbage collection and import."""
