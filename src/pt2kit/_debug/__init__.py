"""Finding where a program goes wrong."""
