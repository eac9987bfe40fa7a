"""Labelled messages, from a user's table or from ToxicChat."""
