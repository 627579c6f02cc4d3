"""Facts about a program that need no run."""
