"""Edits that change what a program computes. Each is judged against the original."""
