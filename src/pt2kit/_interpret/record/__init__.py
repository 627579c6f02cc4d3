"""Captures over a dataset, and the store that keeps them on disk."""
