"""Running jobs: planning a run, choosing devices, and executing each job in a local or Dask worker."""
