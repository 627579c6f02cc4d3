"""A program and its results as one HTML page. The script is built from `web/`."""
