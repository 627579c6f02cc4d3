"""From a symptom to its cause, module and line."""
