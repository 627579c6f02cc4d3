"""Exports a model without stopping at a fault, and judges what comes out."""
