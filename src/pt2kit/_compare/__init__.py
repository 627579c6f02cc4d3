"""The judge: runs two sides, measures how far apart they are, and finds the culprits."""
