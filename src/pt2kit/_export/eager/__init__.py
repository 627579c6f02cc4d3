"""Follows, records and restores a run of an `nn.Module`."""
