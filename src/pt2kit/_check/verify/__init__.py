"""Runs a finished program beside its model."""
