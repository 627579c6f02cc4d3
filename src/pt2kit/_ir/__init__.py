"""The in-memory program, and the facts that follow from its graph alone."""
