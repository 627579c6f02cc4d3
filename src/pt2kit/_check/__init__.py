"""An nn.Module to an exported program, or every reason why it won't export."""
