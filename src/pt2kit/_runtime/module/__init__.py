"""A program as an `nn.Module`, with the original's tree and hooks."""
