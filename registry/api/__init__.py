"""The Python API that declares and runs studies: `Study`, `Run` and `run`."""
