"""Sees and changes the tensors of a run: capture, hooks, patching, profiling and measuring."""
