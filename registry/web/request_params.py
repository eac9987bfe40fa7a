"""Parsing of the path and query parameters of requests."""

import math

from starlette.exceptions import HTTPException
from starlette.requests import Request

from registry import limits
from registry.errors import InputError
from registry.handle import Registry
from registry.model.version import VersionName
from registry.studies import lookup


def get_request_registry(request: Request) -> Registry:
    """Return the registry that the app of `request` serves."""
    registry: Registry = request.app.state.registry
    return registry


def get_request_study(request: Request) -> VersionName:
    """Return the study version that the path parameter `study` names.

    Raises:
        HTTPException: The version is not registered (status 404).
    """
    return resolve_study_name(request, request.path_params["study"])


def resolve_study_name(request: Request, name: str) -> VersionName:
    """Return the registered version `name`. Raise `HTTPException` 404 if there is none."""
    with get_request_registry(request).db.read() as connection:
        try:
            return lookup.resolve_version_name(connection, name)
        except InputError as error:
            raise HTTPException(404, str(error)) from None


def get_text_param(request: Request, name: str) -> str:
    """Return the query parameter `name`. Raise `InputError` if it is missing or invalid."""
    if name not in request.query_params:
        raise InputError(f'The address lacks "{name}".')
    return limits.validate_text(f'"{name}"', request.query_params[name])


def get_integer_list_param(request: Request, name: str, max_count: int) -> list[int]:
    """Return the query parameter `name` as a list of integers.

    Raises:
        InputError: It is missing, or is not at most `max_count` comma-separated non-negative integers.
    """
    parts = get_text_param(request, name).split(",")
    if len(parts) > max_count or not all(
        part.isascii() and part.isdecimal() and len(part) < 19 for part in parts
    ):
        raise InputError(f'"{name}" takes at most {max_count:,} whole numbers, with commas between them.')
    return list(map(int, parts))


def get_float_param(request: Request, name: str, default: float) -> float:
    """Return the query parameter `name` as a float, or `default` if it is absent.

    Raises:
        InputError: It is not a number.
    """
    try:
        value = float(request.query_params.get(name, default))
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise InputError(f'"{name}" must be a number.')
    return value
