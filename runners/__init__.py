"""Everything that touches torch: models, training, sweeps, timing, and the data loaders."""
