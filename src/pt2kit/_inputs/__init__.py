"""Inputs for a program: read from files, fitted to it, or made up."""
