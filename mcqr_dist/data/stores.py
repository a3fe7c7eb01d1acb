"""A zarr group with arrays X and Y."""

import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import zarr

from mcqr_dist.data.location import Location, read_rows
from mcqr_dist.data.rows import (
    Piece,
    Rows,
    Source,
    column_names,
    group_codes,
    require_aligned,
    require_numbers,
    row_ranges,
    usable_rows,
)
from mcqr_dist.errors import InputError
from mcqr_dist.options import Options, column_list


@dataclass(frozen=True)
class _Reader:
    location: Location
    shapes: dict[str, tuple[int, ...]]
    names: list[str]
    weights: str | None
    groups: list[str]

    def read(self, start: int, stop: int) -> dict[str, Any]:
        group, blocks = self.location.open(), {}
        for name, shape in self.shapes.items():
            array = member(group, name, self.location)
            if array.shape != shape:
                raise InputError(f"{name} in {self.location} has shape {array.shape}, but had {shape} when opened.")
            blocks[name] = read_rows(array, start, stop, self.location)
        return blocks

    def rows(self, start: int, stop: int) -> Rows:
        blocks = self.read(start, stop)
        x = blocks["X"].reshape(stop - start, -1) if self.groups and stop > start else blocks["X"]
        columns = [blocks[name] if name in blocks else x[:, self.names.index(name)] for name in self.groups]
        weights = blocks[self.weights] if self.weights else None
        return usable_rows(self.names, start, x, blocks["Y"], weights, group_codes(*columns) if columns else None)

    def probe(self) -> int:
        """A checksum of the first rows."""
        blocks = self.read(0, min(64, self.shapes["X"][0]))
        return zlib.crc32(np.asarray(blocks["Y"]).tobytes(), zlib.crc32(np.asarray(blocks["X"]).tobytes()))


def member(group: zarr.Group, name: str, location: Location) -> zarr.Array[Any]:
    try:
        found = group.get(name)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"The metadata of {name} in {location} cannot be read: {error}") from error
    if not isinstance(found, zarr.Array):
        present = ", ".join(sorted(group.array_keys())) or "no arrays"
        raise InputError(f"{location} has no array named {name}; it holds {present}.")
    return found


def open_store(location: Location, group: zarr.Group, options: Options) -> Source:
    x, y = member(group, "X", location), member(group, "Y", location)
    n, p, d = require_aligned({"X": x.shape, "Y": y.shape}, str(location))
    covariates, responses = (
        column_names(x.attrs.get("columns"), p, "X"),
        column_names(y.attrs.get("columns"), d, "Y"),
    )
    weights, groups = column_list("weights", options.weights), column_list("groups", options.groups)
    arrays = {"X": x, "Y": y}
    arrays |= {name: member(group, name, location) for name in weights + [g for g in groups if g not in covariates]}
    for name in ["X", "Y", *weights]:
        require_numbers(arrays[name].dtype, f"{name} in {location}")
    shapes = {name: array.shape for name, array in arrays.items()}
    require_aligned(shapes, str(location))
    reader = _Reader(location, shapes, covariates + responses, weights[0] if weights else None, groups)
    pieces = [Piece(partial(reader.rows, *span)) for span in row_ranges(n, p + d, x.chunks[0])]
    return Source(
        str(location),
        pieces,
        covariates,
        responses,
        n,
        False,
        reader.probe,
        reader.weights,
        ",".join(groups) or None,
    )
