"""Faster plans for a call that is repeated with inputs of the same sizes."""
