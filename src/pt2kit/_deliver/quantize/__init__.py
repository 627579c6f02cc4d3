"""Quantises a program: `search` chooses a recipe, and `graft` builds the program for one."""
