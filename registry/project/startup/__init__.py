"""Start-up hooks for the Python subprocesses of a job, which find this directory on their PYTHONPATH.

The hooks record which files a subprocess opens, and make it import the same source code as the job.
"""
