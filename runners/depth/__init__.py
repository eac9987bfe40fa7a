"""The six-layer MLP that the layerdrop and halfdrop studies share: its data, training and inference."""
