"""Loads a study's data splits, stores them and compares them."""
