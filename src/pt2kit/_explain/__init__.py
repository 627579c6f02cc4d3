"""Which parts of an input made a program answer as it did."""
