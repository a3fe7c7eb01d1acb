"""Reading a column's cells as numbers, labels or dates."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import label_of
from mcqr_dist.data.tables.table import GAPS, GROUPED_OR_DECIMAL, Notation, quoted
from mcqr_dist.errors import InputError

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_NO_NUMBER = (*GAPS, "none", ".", "-", "--", "–", "—", "?", "#div/0!", "#value!", "#num!", "\\n")
_DATE_FORMS = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{1,4}[/.-]\d\d?[/.-]\d{2,4}\b")
_DECIMAL_ADVICE = 'The mark could be a decimal or a thousands separator. Give --decimal "." or --decimal ",".'
_DURATION = r"^-?\d{1,5} days?( \+?[0-2]\d:[0-5]\d:[0-5]\d(\.\d{1,9})?)?$"  # as pandas saves one
_SPELLINGS = 100_000  # remembered for each column


@dataclass(frozen=True)
class Labels:
    codes: Integers  # positions in `names`, or -1 where missing
    names: list[str]
    ordered: bool = False  # whether `names` are all the column's categories, in an order that it declares
    integers: Integers | None = None  # what `names` spell, if the column has that type; they are faster to look up

    @classmethod
    def of(cls, codes: Integers, names: Sequence[str | None], ordered: bool = False) -> Labels:
        """Merge repeated names, and treat None as missing."""
        kept = {name: code for code, name in enumerate(dict.fromkeys(n for n in names if n is not None))}
        recode = np.array([-1 if name is None else kept[name] for name in names] + [-1], np.int32)
        return cls(recode[codes], list(kept), ordered)

    def __getitem__(self, rows: slice) -> Labels:
        return Labels(self.codes[rows], self.names, self.ordered, self.integers)


@dataclass(frozen=True)
class Cells:
    """A run of one column."""

    name: str
    values: pa.Array
    start: int
    notation: Notation
    spellings: dict[str, str]  # how this run and earlier ones wrote the labels that are numbers

    def kind(self) -> str | None:
        """Whether the column holds "numbers" or "labels", or None if this run is empty."""
        values = self.values.drop_null()
        if not len(values):
            return None
        if pa.types.is_dictionary(values.type):
            return "labels"
        if _is_text(values):
            # Mostly numbers, however they are spelt, make a numeric column with some bad cells.
            text = self._without_gaps(_tidy(values)).drop_null()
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
        raise InputError(
            f"{self.name} holds dates or times. Write days({name}) for a trend, or C({name}) for a level each."
        )

    def numbers(self) -> Floats:
        values = self._decoded()
        if pa.types.is_temporal(values.type):
            raise InputError(f"{self.name} holds dates or times. Write days({quoted(self.name)}) to count days.")
        if _is_text(values) and self.notation.decimal is None:
            self._require_clear_points(values)
        try:
            plain = not _is_text(values) or self.notation.decimal != ","
            numbers = _floats(values) if plain else self._spelt_numbers(values)
        except pa.ArrowException as error:
            if not _is_text(values):
                raise InputError(f"{self.name} holds {values.type}, which is not a number.") from error
            numbers = self._spelt_numbers(values)
        # The mark -200 also stands for -200.0.
        marks = [mark.lower().replace(self.notation.decimal or ".", ".") for mark in self.notation.missing]
        if codes := [float(mark) for mark in marks if re.match(_NUMBER, mark)]:
            precision = np.float32 if pa.types.is_float32(values.type) else np.float64
            return np.where(np.isin(numbers, np.array(codes, precision)), np.nan, numbers)
        return numbers

    def _decoded(self) -> pa.Array:
        return self.values.dictionary_decode() if pa.types.is_dictionary(self.values.type) else self.values

    def _without_gaps(self, tidy: pa.Array) -> pa.Array:
        gaps = pa.array([*_NO_NUMBER, *map(str.lower, self.notation.missing)])
        return pc.if_else(pc.is_in(tidy, gaps), pa.scalar(None, tidy.type), tidy)

    def _require_clear_points(self, values: pa.Array) -> None:
        """3.606 is 3606 in much of Europe, and only a number such as 3.6 or 0.606 shows that it is not."""
        pointed = self._without_gaps(_tidy(values.filter(pc.match_substring(values, "."))))
        if pc.all(pc.match_substring_regex(pointed, f"^{GROUPED_OR_DECIMAL}$")).as_py():
            raise InputError(f"{self.name} has numbers such as {pointed.drop_null()[0]}. {_DECIMAL_ADVICE}")

    def _spelt_numbers(self, values: pa.Array) -> Floats:
        decimal, thousands = self.notation.decimal or ".", self.notation.thousands
        text = self._without_gaps(_tidy(values))
        marks = f"[ '{thousands or ''}]"
        grouped = pc.match_substring_regex(text, rf"^[-+]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal}]\d*)?$")
        if pc.any(grouped).as_py():
            text = pc.if_else(grouped, pc.replace_substring_regex(text, marks, ""), text)
        if decimal == ",":
            text = pc.replace_substring(pc.replace_substring(text, ".", "·"), ",", ".")
        for word, digit in (("true", "1"), ("false", "0")):
            text = pc.if_else(pc.equal(text, word), pa.scalar(digit, text.type), text)
        if (at := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
            cell = values[at].as_py()
            advice = (
                f"If it marks a missing value, give --missing {shlex.quote(cell.strip()[:60])}. If the column is a "
                f"category, write C({quoted(self.name)}). Otherwise mend or empty that cell."
            )
            if re.fullmatch(r"[-+\d.,]*\d[.,]\d[\d.,]*", cell.strip()):
                advice = _DECIMAL_ADVICE
            raise InputError(f"{self.name} must hold numbers, but {self._where(at)} has {cell[:60]!r}. {advice}")
        return _floats(text)

    def labels(self) -> Labels:
        try:
            coded = self.values if pa.types.is_dictionary(self.values.type) else self.values.dictionary_encode()
        except pa.ArrowException as error:
            raise InputError(f"{self.name} holds {self.values.type}, which cannot be a category.") from error
        codes = coded.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        if pa.types.is_integer(self.values.type) and not self.notation.missing:  # identifiers come in their millions
            names = coded.dictionary.cast(pa.string()).to_pylist()
            return Labels(codes.astype(np.int32), names, integers=coded.dictionary.to_numpy())
        return Labels.of(codes, [*map(self._label, coded.dictionary.to_pylist())], coded.type.ordered)

    def _label(self, value: object) -> str | None:
        if value is None or value != value:
            return None
        label = " ".join(normalize("NFC", value).split()) if isinstance(value, str) else label_of(value)
        if label and label not in self.notation.missing and self.name in self.notation.bare:
            if label.casefold() in GAPS:
                return self._spelt_gap(label, padded=label != value)
            if label[-1].isdigit():
                label = self._spelt_label(label)
        return None if not label or label in self.notation.missing else label

    def _spelt_gap(self, label: str, padded: bool) -> str | None:
        """The parser has taken the plain NA for a gap. What is left of it is padded, or quoted."""
        if self.notation.all_quoted and not self.notation.missing:
            raise InputError(
                f"{self.name} has {label!r} in a file that quotes every cell, so it could be a level or a gap. "
                f"Give --missing {shlex.quote(label)} if it is a gap, or --missing '' if it is a level."
            )
        return None if padded else label

    def _spelt_label(self, written: str) -> str:
        """A column with gaps is saved as 3.0 for 3. No other digit is dropped: 250.1 and 250.10 are two codes."""
        mark = self.notation.decimal or "."
        if not (number := re.fullmatch(rf"(-?\d+)(?:[{mark}]0|[{mark}](\d+))?", written)):
            return written
        label = f"{number[1]}.{number[2]}" if number[2] else number[1]
        if len(self.spellings) < _SPELLINGS:
            self.spellings.setdefault(label, written)
        if (other := self.spellings.get(label, written)) != written:
            raise InputError(
                f"{self.name} has both {other} and {written}. If they are one level, write them alike. "
                "If they are two, quote the column's cells and leave the file's numbers unquoted."
            )
        return label

    def days(self) -> Floats:
        """A duration in days, or days since 1970, in UTC if the cells give a time zone."""
        import pandas as pd

        values = self._decoded()
        if _is_text(values):
            values = pc.if_else(self._without_gaps(_tidy(values)).is_valid(), pc.utf8_trim_whitespace(values), None)
        cells = values.to_pandas()
        if pa.types.is_duration(values.type):
            return (cells / pd.Timedelta(days=1)).to_numpy(float)
        dated = pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)
        if not (dated or _is_text(values) or cells.isna().all()):
            raise InputError(f"days({quoted(self.name)}) needs dates, but the column holds {values.type}.")
        if _is_text(values) and pc.all(pc.match_substring_regex(values, _DURATION)).as_py():
            return (pd.to_timedelta(cells) / pd.Timedelta(days=1)).to_numpy(float)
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
