"""Instructions that are added to a plan: to capture, patch or profile."""
