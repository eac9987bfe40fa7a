"""Baselines for the early-exit classifiers: the language model's own answer, and a TF-IDF classifier."""
