"""Terminal rendering that the command line and the Python API share."""
