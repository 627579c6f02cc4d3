"""Nodes, and what they show of memory, control flow and state."""
