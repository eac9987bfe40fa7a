"""The entry point of a fork server, the process from which job processes are forked.

It is a `__main__.py` because `multiprocessing` would rerun a main module of any other name in each worker
process that a stage starts.
"""

import gc
import sys

from registry.model.source import BUILT_IN_PACKAGES


def is_lazy_import_allowed(importer: str | None, *_: object) -> bool:
    """Return whether the module named `importer` may use lazy imports. Sealbook's own modules may not.

    Job processes are forked from this process, so an import that is deferred here would have to be repeated
    in every job.
    """
    return (importer or "").partition(".")[0] not in ("registry", "sealbook", *BUILT_IN_PACKAGES)


if __name__ == "__main__":
    gc.disable()  # this process allocates mostly modules, which are never freed
    if sys.version_info >= (3, 15):
        sys.set_lazy_imports_filter(is_lazy_import_allowed)
    from registry.execution.worker import fork_server

    fork_server.main()
