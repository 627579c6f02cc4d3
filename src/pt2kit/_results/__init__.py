"""The plain data that the verbs return."""
