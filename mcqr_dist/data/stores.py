"""A zarr group with arrays X and Y."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mcqr_dist.data.location import Location
from mcqr_dist.data.members import Members
from mcqr_dist.data.rows import (
    Origin,
    Piece,
    Rows,
    Source,
    column_names,
    group_codes,
    model_shape,
    require_aligned,
    require_numbers,
    row_ranges,
    usable_rows,
)
from mcqr_dist.errors import InputError
from mcqr_dist.options import FitOptions, column_list

STORE_KEY = "mcqr_dist"  # the attribute in which a converted store describes itself
STORE_VERSION = 1


@dataclass(frozen=True)
class Arrays:
    """Some arrays of a store. A copy that is sent to a worker opens them anew, and checks that they are the same."""

    location: Location
    shapes: dict[str, tuple[int, ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrays, (self.location, self.shapes)

    @cached_property
    def _members(self) -> Members:
        members = Members(self.location)
        for name, shape in self.shapes.items():
            if (now := members.shape(name)) != shape:
                raise InputError(f"{name} in {self.location} has shape {now}, but had {shape} when it was opened.")
        return members

    def read(self, start: int, stop: int) -> dict[str, Any]:
        return {name: self._members.read(name, start, stop) for name in self.shapes}


@dataclass(frozen=True)
class _Reader:
    arrays: Arrays
    names: list[str]
    weights: str | None
    groups: list[str]
    converted: bool

    def rows(self, start: int, stop: int) -> Rows:
        blocks = self.arrays.read(start, stop)
        x = blocks["X"].reshape(stop - start, -1) if self.groups and stop > start else blocks["X"]
        columns = [blocks[name] if name in blocks else x[:, self.names.index(name)] for name in self.groups]
        groups = None if not columns else columns[0] if self.converted else group_codes(*columns)
        index = blocks["rows"] if self.converted else np.arange(start, stop)
        return usable_rows(self.names, index, x, blocks["Y"], blocks[self.weights] if self.weights else None, groups)

    def probe(self) -> int:
        """A checksum of the first rows."""
        blocks = self.arrays.read(0, min(64, self.arrays.shapes["X"][0]))
        return zlib.crc32(np.asarray(blocks["Y"]).tobytes(), zlib.crc32(np.asarray(blocks["X"]).tobytes()))


def stored_origin(members: Members) -> Origin | None:
    """What a converted store remembers of its table."""
    if (saved := members.group.attrs.get(STORE_KEY)) is None:
        return None
    try:
        if saved["format_version"] > STORE_VERSION:  # type: ignore[call-overload,index,operator]
            raise InputError(f"{members.location} was converted by a later release. Upgrade mcqr-dist.")
        return Origin.from_dict(saved)
    except (KeyError, TypeError) as error:
        raise InputError(f"The {STORE_KEY} attribute of {members.location} is damaged: {error!r}.") from error


def open_store(location: Location, formula: str | None, options: FitOptions) -> Source:
    members = Members(location)
    n, p, d = model_shape({name: members.shape(name) for name in "XY"}, str(location))
    covariates, responses = column_names(members.labels("X"), p, "X"), column_names(members.labels("Y"), d, "Y")
    weights, groups = column_list("weights", options["weights"]), column_list("groups", options["groups"])
    origin = Origin(",".join(weights) or None, ",".join(groups) or None)
    if converted := stored_origin(members):
        origin = _as_converted(converted, origin, formula, options, location)
        weights, groups = ["weights"] * bool(origin.weights), ["groups"] * bool(origin.groups)
    extra = [*weights, *(name for name in groups if converted or name not in covariates), *["rows"] * bool(converted)]
    for name in ["X", "Y", *weights]:
        require_numbers(members.dtype(name), f"{name} in {location}")
    shapes = {name: members.shape(name) for name in ["X", "Y", *extra]}
    require_aligned(shapes, str(location))
    arrays = Arrays(location, shapes)
    reader = _Reader(arrays, covariates + responses, weights[0] if weights else None, groups, bool(converted))
    pieces = [Piece(partial(reader.rows, *span)) for span in row_ranges(n, p + d, members.chunk_rows("X"))]
    return Source(str(location), pieces, covariates, responses, n, False, reader.probe, origin)


def _as_converted(
    stored: Origin, asked: Origin, formula: str | None, options: FitOptions, location: Location
) -> Origin:
    """A converted store holds only what its conversion was asked for, and a fit uses that."""
    assert stored.encoding is not None
    for option, wanted, held in (
        ("formula", formula, stored.encoding["formula"]),
        ("weights", asked.weights, stored.weights),
        ("groups", asked.groups, stored.groups),
    ):
        if wanted is not None and wanted.replace(" ", "") != (held or "").replace(" ", ""):
            was = f"with --{option} {held!r}" if held else f"without --{option}"
            raise InputError(f"{location} was converted {was}. Convert the table again with --{option} {wanted!r}.")
    return stored if options["serial"] is None else replace(stored, groups=None)
