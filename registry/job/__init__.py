"""The API through which a stage's function reads its inputs and records its outputs."""
