"""Text from a language model, one token at a time."""
