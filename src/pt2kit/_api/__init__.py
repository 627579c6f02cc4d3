"""The public functions that join layers."""
