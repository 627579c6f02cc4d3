"""Compilers and runtimes: the built-in ones, the user's own, and the worker that runs them."""
