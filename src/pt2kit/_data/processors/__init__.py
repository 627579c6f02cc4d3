"""Hugging Face's processors, stored as data and applied without transformers."""
