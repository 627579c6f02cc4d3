"""Which modules and lines of a program, a model or a finished file are to blame."""
