"""A backend stores what a `Context` reports, in the run's record or on a Determined master."""
