"""The parties to a comparison, each behind one protocol."""
