"""The stages of the layerdrop study that run a network."""
