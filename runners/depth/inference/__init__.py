"""Inference that skips layers according to bit masks: all masks at once, one mask, or one for each image."""
