"""Reading saved JSON. Whatever was saved may have been damaged or edited, so it is checked against a declared type.

A declaration is a dataclass or a TypedDict. Its fields may also be `Floats`, `Number` or `Count`, and a ValueError
from a dataclass's `__post_init__` is reported like a wrong type.
"""

import json
import math
from pathlib import Path

import msgspec

from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike
from mcqr_dist.saved import Number


def read_saved[T](path: PathLike, declared: type[T], what: str, newest_version: int) -> T:
    """Read a JSON file that should hold `what`, such as "a saved fit"."""
    try:
        saved = json.loads(Path(path).expanduser().read_bytes(), parse_constant=lambda _: None)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not {what}: it is not JSON ({error}).") from error
    return versioned(saved, declared, path, what, newest_version)


def versioned[T](saved: object, declared: type[T], where: object, what: str, newest_version: int) -> T:
    """As `checked`, for an object with a `format_version`, which this release must know."""
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{where} is not {what}: it has no format_version.")
    if version > newest_version:
        raise InputError(
            f"{where} has format version {version}, and this release reads up to {newest_version}. Upgrade mcqr-dist."
        )
    return checked(saved, declared, where, what)


def checked[T](saved: object, declared: type[T], where: object, what: str) -> T:
    """Parsed JSON as the declared type, or an error that names the field at fault."""
    try:
        return msgspec.convert(saved, declared, dec_hook=_numeric)
    except (msgspec.ValidationError, OverflowError) as error:
        cause = str(error).replace("`$.", "`").replace("`", "").rstrip(".")
        raise InputError(f"{where} is not {what}, or is damaged: {cause}.") from error


def _numeric(declared: type, value: object) -> object:
    """A `Number` or an array. NumPy alone would also take text and booleans for numbers."""
    import numpy as np

    cells = np.array(value, object)
    if {*map(type, cells.ravel())} - {int, float, type(None)} or (declared is Number and cells.ndim):
        raise ValueError("Expected a number" if declared is Number else "Expected numbers in rows of equal length")
    numbers = cells.astype(float)
    numbers[np.isinf(numbers)] = math.nan
    return Number(numbers) if declared is Number else numbers
