"""The stages of the early-exit studies, which classify a message from a language model's early layers."""
