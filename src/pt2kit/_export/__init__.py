"""A model to a program: why it won't export, its repair, pretrained models and caches."""
