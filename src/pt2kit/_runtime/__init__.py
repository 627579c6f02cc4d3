"""The one executor: a program and tensors in, tensors out."""
