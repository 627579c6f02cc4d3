"""Compiles a program to a plan of direct operator calls, and runs that."""
