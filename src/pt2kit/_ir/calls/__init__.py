"""The original module calls, as far as a graph shows them."""
