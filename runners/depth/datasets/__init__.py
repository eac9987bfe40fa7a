"""Image sources: IDX files on disk, and the MNIST download."""
