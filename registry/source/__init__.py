"""Captures the user's code for stages and loaders, and imports the captured copy."""
