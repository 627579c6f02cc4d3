"""Follows a run of an eager model: its calls, its lines and its state."""
