"""Reading zarr arrays so that nothing lost goes unnoticed: one alone, or the members of a group with rows first."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import zarr

from mcqr_dist.data.location import Location, absent_chunk
from mcqr_dist.data.rows import label_of
from mcqr_dist.data.storage import reading
from mcqr_dist.errors import InputError

if TYPE_CHECKING:
    import xarray

Selection = slice | int | tuple[slice | int, ...]

# Two fill values for each kind of dtype, as zarr.json spells them. The rarer in data, the fewer second reads.
_MARKS = {"b": (True, False), "f": (-60321.123456789, 60321.123456789)} | dict.fromkeys("iumM", (113, 109))
_TEXT_MARKS = ("Zm9v", "YmFy")  # also valid as base64, which arrays of bytes need


class CheckedArray:
    """A zarr array that refuses to read a lost chunk as the fill value. It is pickled as its location."""

    def __init__(self, location: Location, opened: zarr.Array | None = None) -> None:
        with reading(f"{location} cannot be opened as a zarr array"):
            if opened is None:
                opened = zarr.open_array(location.checked_store(), path=location.path, mode="r")
            self.shape, self.ndim, self.dtype, self.chunks = opened.shape, opened.ndim, opened.dtype, opened.chunks
        self.location, self.raw, self.attrs = location, opened, dict(opened.attrs)

    @classmethod
    def of(cls, array: zarr.Array, allow_missing: bool) -> CheckedArray:
        return cls(Location.of(array, allow_missing))

    def __reduce__(self) -> tuple[type, tuple[Location]]:
        return CheckedArray, (self.location,)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Selection) -> np.ndarray:
        """A chunk that is absent from a shard is never asked of the store. It shows by following the fill value."""
        with reading(f"{self.location} cannot be read; it may be truncated or corrupt"):
            if (marked := self._with_another_fill) is None:
                return np.asarray(self.raw[selection])
            values = np.asarray(marked[selection])
            suspect = values == marked.fill_value
            if suspect.any() and (np.asarray(self.raw[selection])[suspect] != marked.fill_value).any():
                raise absent_chunk(f"{self.location}: A chunk inside a shard")
            return values

    @cached_property
    def _with_another_fill(self) -> zarr.Array | None:
        metadata = self.raw.metadata.to_dict()
        if self.location.allow_missing or "sharding_indexed" not in str(metadata.get("codecs")):
            return None
        marks = _MARKS.get(self.dtype.kind, _TEXT_MARKS)
        twins = (zarr.Array.from_dict(self.raw.store_path, metadata | {"fill_value": mark}) for mark in marks)
        return next(twin for twin in twins if twin.fill_value != self.raw.fill_value)

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the axes, if each has one of its own."""
        names = self.attrs.get("_ARRAY_DIMENSIONS") or getattr(self.raw.metadata, "dimension_names", None) or ()
        return tuple(names) if isinstance(names, list | tuple) and len({*names} - {None}) == self.ndim else ()


class Members:
    """The arrays of a group. Those with named dimensions are decoded as xarray would decode them."""

    def __init__(self, location: Location) -> None:
        self.location, self.group = location, location.open()
        self._arrays: dict[str, CheckedArray | None] = {}
        self._variables: dict[str, xarray.Variable] = {}

    def names(self) -> list[str]:
        with reading(f"The list of arrays in {self.location} cannot be read"):
            return sorted(self.group.array_keys())

    def _find(self, name: str) -> CheckedArray | None:
        if name not in self._arrays:
            with reading(f"The metadata of {name} in {self.location} cannot be read; it may be truncated or corrupt"):
                found = self.group.get(name)
            self._arrays[name] = None
            if isinstance(found, zarr.Array):
                self._arrays[name] = CheckedArray(replace(self.location, path=found.path), found)
        return self._arrays[name]

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def array(self, name: str) -> CheckedArray:
        if (found := self._find(name)) is None:
            advice = " For a group of named columns, give a formula." if name in ("X", "Y") else ""
            present = ", ".join(self.names()) or "no arrays"
            raise InputError(f"{self.location} has no array named {name}; it holds {present}.{advice}")
        return found

    def from_xarray(self, name: str) -> bool:
        array = self.array(name)
        return len(array.dimensions) == array.ndim

    @cached_property
    def dataset(self) -> "xarray.Dataset":
        from mcqr_dist.data.decoding import decoded

        with reading(f"What xarray wrote in {self.location} cannot be read"):
            return decoded({name: self.array(name) for name in self.names() if self.from_xarray(name)})

    def _decoded(self, name: str) -> "CheckedArray | xarray.Variable":
        array = self.array(name)
        if not array.dimensions:
            return array
        if name not in self._variables:
            from mcqr_dist.data.decoding import decoded

            with reading(f"What xarray wrote in {array.location} cannot be read"):
                variable = decoded({name: array})[name].variable
            self._variables[name] = variable.transpose(array.dimensions[self._row_axis(name)], ...)
        return self._variables[name]

    def _row_axis(self, name: str) -> int:
        """The first axis, unless the names of the dimensions single out another as the one that X and Y share."""
        arrays = [self.array(member) for member in "XY" if self.has(member) and self.array(member).dimensions]
        axes = [set(zip(array.dimensions, array.shape, strict=True)) for array in arrays]
        shared = set.intersection(*axes) if axes else set()
        if len(arrays) == 2 and len(shared) > 1:
            if {"_FillValue", "_ARRAY_DIMENSIONS"} & arrays[0].attrs.keys():  # to xarray, these are two grids
                raise InputError(
                    f"In {self.location}, X has dimensions {arrays[0].dimensions} and Y has {arrays[1].dimensions}. "
                    "They must share exactly one, that of the rows."
                )
            return 0
        if len(arrays) == 1 and self.has("X") and self.has("Y"):
            return 0
        rows, _ = max(sorted(shared), key=lambda axis: axis[1], default=(None, 0))
        dimensions = self.array(name).dimensions
        return dimensions.index(rows) if rows in dimensions else 0

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._decoded(name).shape)

    def dtype(self, name: str) -> np.dtype:
        return self._decoded(name).dtype

    def labels(self, name: str) -> object:
        """The coordinate along an array's columns, or else whatever its `columns` attribute holds."""
        array = self.array(name)
        if len(array.dimensions) == 2:
            across = array.dimensions[1 - self._row_axis(name)]
            if self.has(across) and self.array(across).dimensions[:1] == (across,):
                return [label_of(label) for label in self.read(across, 0, self.shape(across)[0]).tolist()]
        return array.attrs.get("columns")

    def chunk_rows(self, name: str) -> int:
        array = self.array(name)
        return int(array.chunks[self._row_axis(name) if array.dimensions else 0])

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        with reading(f"Rows {start:,} to {stop - 1:,} of {name} in {self.location} cannot be decoded"):
            return np.asarray(self._decoded(name)[start:stop])
