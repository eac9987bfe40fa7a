"""Content-addressed file storage, in a local directory or at any fsspec URL."""
