"""Training engines: interchangeable implementations of the same SGD step."""
