"""Runs a program, and measures how far two tensors are apart."""
