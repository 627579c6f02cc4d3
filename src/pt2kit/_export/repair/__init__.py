"""A faulty model to a right program: guards first, and then the exact rewrites that pass."""
