"""Giving checked zarr arrays to xarray, which undoes their packing and masks their gaps."""

import base64
import struct

import numpy as np
import xarray
from xarray.backends import AbstractDataStore, BackendArray
from xarray.core import indexing

from mcqr_dist.data.members import CheckedArray
from mcqr_dist.errors import InputError

_PACKING = {"scale_factor", "add_offset"}  # whoever packs an array also chooses its fill value


def decoded(arrays: dict[str, CheckedArray]) -> xarray.Dataset:
    """Nothing is read until it is indexed."""
    return xarray.open_dataset(_Variables(arrays), engine="store", cache=False, create_default_indexes=False)


class _Variables(AbstractDataStore):
    def __init__(self, arrays: dict[str, CheckedArray]) -> None:
        self.arrays = arrays

    def get_attrs(self) -> dict[str, object]:
        return {}

    def get_variables(self) -> dict[str, xarray.Variable]:
        return {name: _variable(array) for name, array in self.arrays.items()}


def _variable(array: CheckedArray) -> xarray.Variable:
    attributes = {key: value for key, value in array.attrs.items() if key != "_ARRAY_DIMENSIONS"}
    fill, zero_is_ambiguous = array.raw.fill_value, False
    if array.raw.metadata.zarr_format == 3:
        if array.dtype.kind == "f" and isinstance(text := attributes.get("_FillValue"), str):
            (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(text)) if "=" in text else (float(text),)
    elif (
        fill is not None
        and array.dtype.kind != "b"
        and (fill != 0 or not {"_FillValue", "missing_value"} & {*attributes})
    ):
        # In format 2 xarray keeps its mark for gaps as the fill value, where zarr itself puts 0 by default.
        zero_is_ambiguous = array.dtype.kind in "iuf" and fill == 0 and not _PACKING & attributes.keys()
        if not zero_is_ambiguous:
            attributes["_FillValue"] = fill
    return xarray.Variable(array.dimensions, indexing.LazilyIndexedArray(_Lazy(array, zero_is_ambiguous)), attributes)


class _Lazy(BackendArray):
    def __init__(self, array: CheckedArray, zero_is_ambiguous: bool) -> None:
        self.array, self.zero_is_ambiguous = array, zero_is_ambiguous
        self.shape, self.dtype = array.shape, array.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.BASIC
        values = indexing.explicit_indexing_adapter(key, self.shape, support, self.array.__getitem__)
        if self.zero_is_ambiguous and not values.all():
            raise InputError(
                f"{self.array.location} holds zeros, and 0 is also its fill value, which xarray takes for a gap. "
                'If the zeros are real, set "fill_value" to null in its .zarray file. '
                'If they are gaps, give it the attribute "missing_value": 0.'
            )
        return values
