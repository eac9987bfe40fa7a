"""Sealbook's loggers: children of the `logging` logger `sealbook`, which `--verbose` sends to stderr."""

import logging

ROOT_LOGGER_NAME = "sealbook"


def get_logger(module_name: str) -> logging.Logger:
    """Return the logger of a module: `sealbook.store.volume` for `registry.store.volume`.

    Nothing filters log records, even after a job has read held-out data, so callers must not log secrets or
    held-out values. If an exception's message can quote users' code or data, log only the exception's type.
    """
    return logging.getLogger(f"{ROOT_LOGGER_NAME}.{module_name.removeprefix('registry.')}")
