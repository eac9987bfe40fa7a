"""`make gpu-check`: the checks that need a real GPU, in under ten minutes."""
