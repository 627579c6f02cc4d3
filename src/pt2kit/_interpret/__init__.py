"""A program to insight: answers, generation, explanations and recorded datasets."""
