"""Judges a back end, finds the nodes that it gets wrong, and reduces them for a bug report."""
