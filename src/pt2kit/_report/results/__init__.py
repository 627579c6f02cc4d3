"""The plain data that verbs return."""
