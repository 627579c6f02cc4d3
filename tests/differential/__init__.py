"""Seeded small modules, on which every verb runs beside eager PyTorch."""
