"""Analyses of the halfdrop study, which trains networks while randomly skipping some residual branches.

A subset is a bit mask of the branches that may be skipped in training, so it identifies one trained network
of each seed. Every evaluation runs all layers. An endpoint is a checkpoint of a run: "selected" on validation
data, or "final".
"""
