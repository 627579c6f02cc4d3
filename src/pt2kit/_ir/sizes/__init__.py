"""Dynamic sizes: their expressions, ranges and guards."""
