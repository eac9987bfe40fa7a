"""Patches that speed up Triton's interpreter without changing its results."""

import inspect
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter


@cache
def _list_builtins(namespace):
    return [name for name, member in inspect.getmembers(namespace) if tl.core.is_builtin(member)]


def _patch_builtins(namespace, builder, scope):
    """Patch the builtins from a cached list. Triton's version scans `namespace` at every launch and nested
    call.
    """
    for name in _list_builtins(namespace):
        if tl.core.is_builtin(member := getattr(namespace, name)):
            interpreter._patch_attr(namespace, name, member, builder, scope)


@contextmanager
def speed_up_interpreter():
    builder = interpreter.interpreter_builder
    # Every integer operation is done again in 64 bits, for an assertion that is only made in debug mode.
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        mock.patch.object(builder, "options", options),
        mock.patch.object(interpreter, "_patch_builtin", _patch_builtins),
    ):
        yield
