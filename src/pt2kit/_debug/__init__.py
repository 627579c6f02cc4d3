"""Finds where a NaN was born, and shrinks a failing program."""
