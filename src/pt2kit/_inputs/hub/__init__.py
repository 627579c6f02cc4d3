"""Hugging Face models and their processors."""
