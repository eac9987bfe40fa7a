"""Start-up hook of every Python process that the tests start; conftest.py puts it on the path.

Most of those processes do little but import. The garbage collector would take a quarter of their time, by
traversing the new modules repeatedly and once more at exit.

A deprecation that Sealbook causes is an error here, as pyproject.toml makes it in the pytest process.
"""

import atexit
import gc
import os
import sys
import warnings

gc.set_threshold(50_000)
STARTING_PID = os.getpid()

PROJECT_MODULE_PATTERN = r"(sealbook|registry|runners|analyses|benchmarks)(\.|$)"
for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
    warnings.filterwarnings("error", category=category, module=PROJECT_MODULE_PATTERN)


@atexit.register
def skip_final_collection():
    # a forked job uses `gc` to find its open files after its exit handlers
    if os.getpid() != STARTING_PID:
        return
    if "triton" not in sys.modules:  # which would print a list of its objects that were never freed
        gc.freeze()
