"""A program to a checked artefact, or every reason why a back end can't take it."""
