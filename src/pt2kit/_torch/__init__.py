"""Thin wrappers over torch's private API. No other package touches it."""
