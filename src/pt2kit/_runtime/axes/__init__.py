"""Follows one axis of the inputs, such as the batch or the tokens, through a program."""
