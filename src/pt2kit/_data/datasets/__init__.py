"""Any source of samples, as batches that a program can take."""
