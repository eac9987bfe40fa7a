"""Plans a run, and submits each job to local or Dask workers once the jobs it depends on have finished."""
