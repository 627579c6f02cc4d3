"""Other ways to write an operator, for a back end that fails on it."""
