"""A program to another, or to a runtime's file: resize, cast, quantize, rewrite and lower."""
