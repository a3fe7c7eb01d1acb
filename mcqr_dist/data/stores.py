"""The arrays of a zarr group as tasks read them, and what a converted store says of itself."""

from collections import Counter
from functools import cached_property
from itertools import starmap
from typing import NotRequired, TypedDict

import msgspec
import numpy as np

from mcqr_dist.data.factors import Factor
from mcqr_dist.data.location import Location
from mcqr_dist.data.members import Members
from mcqr_dist.data.rows import Origin
from mcqr_dist.errors import InputError
from mcqr_dist.loading import versioned
from mcqr_dist.saved import Count, LeftOut, SavedEncoding

STORE_KEY = "mcqr_dist"  # the attribute in which a converted store describes itself
STORE_VERSION = 2


class Reopening:
    """A group that is pickled as its location, so that a worker opens it anew, once for all its arrays."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def __reduce__(self) -> tuple[type, tuple[Location]]:
        return Reopening, (self.location,)

    @cached_property
    def members(self) -> Members:
        return Members(self.location)


class Member:
    """One array of a group, with rows first."""

    def __init__(self, group: Reopening, name: str) -> None:
        members, self.group, self.name, self.location = group.members, group, name, group.location
        self.shape, self.dtype = members.shape(name), members.dtype(name)
        self.chunks = (members.chunk_rows(name),) if self.shape else ()
        self.attrs = {"columns": members.labels(name)}

    def __getitem__(self, rows: slice) -> np.ndarray:
        if (now := self.group.members.shape(self.name)) != self.shape:
            raise InputError(
                f"{self.name} in {self.location} has shape {now}, but had {self.shape} when it was opened."
            )
        return self.group.members.read(self.name, rows.start, rows.stop)


class _SavedOrigin(TypedDict):
    weights: str | None
    groups: str | None
    encoding: SavedEncoding
    n_dropped: Count
    dropped: list[LeftOut]
    notes: list[str]
    two_way: NotRequired[bool]
    factors: NotRequired[list[str]]


def stored_origin(members: Members) -> Origin | None:
    """What a converted store remembers of its table."""
    if (attribute := members.group.attrs.get(STORE_KEY)) is None:
        return None
    where = f"The {STORE_KEY} attribute of {members.location}"
    saved = versioned(attribute, _SavedOrigin, where, "that of a converted store", STORE_VERSION)
    reasons = Counter({(item["column"], item["reason"]): item["rows"] for item in saved["dropped"]})
    weights, groups, two_way = saved["weights"], saved["groups"], saved.get("two_way", False)
    factors = _factors(members, saved["factors"]) if "factors" in saved else []
    return Origin(weights, groups, saved["encoding"], saved["n_dropped"], reasons, saved["notes"], two_way, factors)


def _factors(members: Members, names: list[str]) -> list[Factor]:
    """Their labels are too many for an attribute, so an array holds them as the bytes of a JSON list of lists."""
    text = members.read("labels", 0, members.shape("labels")[0]).tobytes()
    try:
        return [*starmap(Factor, zip(names, msgspec.json.decode(text, type=list[list[str]]), strict=True))]
    except ValueError as error:
        raise InputError(f"The labels in {members.location} are damaged ({error}). Convert the table again.") from error
