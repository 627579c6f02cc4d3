"""Bytes to programs and back."""
