"""Programs to new programs."""
