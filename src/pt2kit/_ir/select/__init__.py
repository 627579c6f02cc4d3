"""Addresses, and the selectors that pick them."""
