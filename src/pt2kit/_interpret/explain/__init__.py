"""Attributions, and the test of how far to trust them."""
