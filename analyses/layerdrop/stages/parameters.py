"""Read a job's integer and fractional parameters, and validate their types and ranges."""

from sealbook import InputError, Job


def get_count_parameter(job: Job, name: str, maximum: int = 1_000_000) -> int:
    """Return the job's parameter `name`. Raise `InputError` unless it is an integer from 1 to `maximum`."""
    value = job.params[name]
    if type(value) is not int or not 1 <= value <= maximum:
        raise InputError(
            f'The parameter "{name}" cannot be {value!r}. Use a whole number from 1 to {maximum:,}.'
        )
    return value


def get_fraction_parameter(job: Job, name: str) -> float:
    """Return the job's parameter `name`. Raise `InputError` unless it is a number from 0 to 1."""
    value = job.params[name]
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise InputError(
            f'The parameter "{name}" cannot be {value!r}. Use a fraction, such as 0.002 for 0.2%.'
        )
    return float(value)
