"""From a symptom to the module, the line and the kind of the fault."""
