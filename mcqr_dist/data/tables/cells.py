"""Reading a column's cells as numbers, labels or dates."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import label_of
from mcqr_dist.data.tables.table import Notation, quoted
from mcqr_dist.errors import InputError

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")
_NO_NUMBER = (*_NO_LABEL, "none", ".", "-", "--", "–", "—", "?", "#div/0!", "#value!", "#num!", "\\n")
_DATE_FORMS = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{1,4}[/.-]\d\d?[/.-]\d{2,4}\b")


@dataclass(frozen=True)
class Labels:
    codes: Integers  # positions in `names`, or -1 where missing
    names: list[str]
    ordered: bool = False  # whether `names` are all the column's categories, in an order that it declares

    @classmethod
    def of(cls, codes: Integers, names: Sequence[str | None], ordered: bool = False) -> "Labels":
        """Merge repeated names, and treat None as missing."""
        kept = {name: code for code, name in enumerate(dict.fromkeys(n for n in names if n is not None))}
        recode = np.array([-1 if name is None else kept[name] for name in names] + [-1], np.int32)
        return cls(recode[codes], list(kept), ordered)

    def __getitem__(self, rows: slice | int) -> Any:
        if isinstance(rows, int):  # hash_labels takes a pair
            return (self.codes, self.names)[rows]
        return Labels(self.codes[rows], self.names, self.ordered)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.codes, self.names))


@dataclass(frozen=True)
class Cells:
    """A run of one column. `notation` is set if it came from a text file."""

    name: str
    values: pa.Array
    start: int
    notation: Notation | None

    def kind(self) -> str | None:
        """Whether the column holds "numbers" or "labels", or None if this run is empty."""
        values = self.values.drop_null()
        if not len(values):
            return None
        if pa.types.is_dictionary(values.type):
            return "labels"
        if _is_text(values):
            # Mostly numbers, however they are spelt, make a numeric column with some bad cells.
            text = _tidy(values)
            text = text.filter(pc.invert(pc.is_in(text, pa.array(_NO_NUMBER))))
            if not len(text):
                return None
            if sum(bool(_DATE.match(cell)) for cell in text[:20].to_pylist()) <= min(len(text), 20) / 2:
                numeric = pc.match_substring_regex(
                    text, r"^(true|false|[-+(]?[$€£]? ?[\d.,' ]*\d[.]?(e[-+]?\d+)? ?[%$€£)-]?)$"
                )
                return "numbers" if pc.mean(numeric).as_py() > 0.5 else "labels"
        elif not pa.types.is_temporal(values.type):
            return "numbers"
        name = quoted(self.name)
        raise InputError(f"{self.name} holds dates. Write days({name}) for a trend, or C({name}) for a level each.")

    def numbers(self) -> Floats:
        values = self.values.dictionary_decode() if pa.types.is_dictionary(self.values.type) else self.values
        if pa.types.is_temporal(values.type):
            raise InputError(f"{self.name} holds dates or times. Write days({quoted(self.name)}) to count days.")
        if not _is_text(values) or self.notation is None or self.notation.decimal == ".":
            try:
                return _floats(values)
            except pa.ArrowException as error:
                if not _is_text(values):
                    raise InputError(f"{self.name} holds {values.type}, which is not a number.") from error
        return self._spelt_numbers(values)

    def _spelt_numbers(self, values: pa.Array) -> Floats:
        decimal, thousands = self.notation or Notation()
        text = _tidy(values)
        marks = f"[ '{thousands or ''}]"
        grouped = pc.match_substring_regex(text, rf"^[-+]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal}]\d*)?$")
        if pc.any(grouped).as_py():
            text = pc.if_else(grouped, pc.replace_substring_regex(text, marks, ""), text)
        if decimal == ",":
            text = pc.replace_substring(
                pc.if_else(pc.equal(text, "."), "", pc.replace_substring(text, ".", "·")), ",", "."
            )
        text = pc.if_else(pc.is_in(text, pa.array(_NO_NUMBER)), pa.scalar(None, text.type), text)
        for word, digit in (("true", "1"), ("false", "0")):
            text = pc.if_else(pc.equal(text, word), pa.scalar(digit, text.type), text)
        if (at := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
            cell = values[at].as_py()
            advice = f"If it is a category, write C({quoted(self.name)}); otherwise mend or empty that cell."
            if re.fullmatch(r"[-+\d.,]*\d[.,]\d[\d.,]*", cell.strip()):
                advice = "Its mark could be a decimal or a thousands separator: save the numbers without grouping."
            raise InputError(f"{self.name} must hold numbers, but {self._where(at)} has {cell[:60]!r}. {advice}")
        return _floats(text)

    def labels(self) -> Labels:
        try:
            coded = self.values if pa.types.is_dictionary(self.values.type) else self.values.dictionary_encode()
        except pa.ArrowException as error:
            raise InputError(f"{self.name} holds {self.values.type}, which cannot be a category.") from error
        codes = coded.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return Labels.of(codes, [*map(self._label, coded.dictionary.to_pylist())], coded.type.ordered)

    def _label(self, value: Any) -> str | None:
        if value is None or value != value:
            return None
        if not isinstance(value, str):
            return label_of(value)
        value = " ".join(normalize("NFC", value).split())
        if self.notation is None:
            return value or None
        if value.casefold() in _NO_LABEL:
            return None
        if re.fullmatch(rf"-?\d{{1,15}}[{self.notation.decimal}]\d+", value):
            return label_of(float(value.replace(",", ".")))
        return value

    def days(self) -> Floats:
        """Days since 1970, in UTC if the cells give a time zone."""
        import pandas as pd

        cells = self.values.to_pandas()
        if not (pa.types.is_temporal(self.values.type) or _is_text(self.values) or cells.isna().all()):
            raise InputError(f"days({quoted(self.name)}) needs dates, but the column holds {self.values.type}.")
        dates = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
        if len(bad := np.flatnonzero(dates.isna() & cells.notna())):
            readings = (pd.to_datetime(cells, format=form, utc=True, errors="coerce") for form in _DATE_FORMS)
            whole = [reading for reading in readings if reading.count() == cells.count()]
            if not whole or not whole[0].equals(whole[-1]):
                cause = "The day could come first or second" if whole else "The column is not in one form of date"
                raise InputError(
                    f"In {self.name}, {self._where(bad[0])} has {cells.iloc[bad[0]]!r}. {cause}: "
                    "write dates year first, as in 2024-01-31."
                )
            dates = whole[0]
        return ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)

    def _where(self, at: int) -> str:
        return f"row {self.start + at} (counting the first row of data as 0)"


def _is_text(values: pa.Array) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def _tidy(values: pa.Array) -> pa.Array:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(values))
    if pc.all(pc.string_is_ascii(text)).as_py():
        return text
    return pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), "[\u00a0\u202f’]", " ")


def _floats(values: pa.Array) -> Floats:
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
