"""The options and the console that the verbs share."""
