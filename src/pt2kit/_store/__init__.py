"""Captured tensors on disk."""
