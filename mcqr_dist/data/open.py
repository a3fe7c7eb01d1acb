"""Telling what kind of data was given."""

import os
from typing import Any

from mcqr_dist.data.pairs import open_pair
from mcqr_dist.data.rows import Source
from mcqr_dist.errors import InputError
from mcqr_dist.options import Options


def open_data(data: Any, options: Options) -> Source:
    if isinstance(data, tuple | list) and len(data) == 2:
        return open_pair(data[0], data[1], options)
    import zarr

    from mcqr_dist.data.location import Location
    from mcqr_dist.data.stores import open_store

    if not isinstance(data, str | os.PathLike | zarr.Group):
        raise InputError(f"Expected a path, a zarr group or a pair (X, Y), not {type(data).__name__}.")
    location = Location.of(data, options.allow_missing_chunks)
    return open_store(location, location.open(), options)
