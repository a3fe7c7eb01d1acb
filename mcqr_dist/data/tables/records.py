"""Cutting text into records and cells, by the rules of Arrow's parser, and refusing quotes that would hide rows."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Integers
from mcqr_dist.errors import InputError

MAX_RECORD_BYTES = 2**24

_QUOTED = rb'(?:"[^"]*+")++(?!")'
_QUOTED_IN_LINE = rb'(?:"[^"\r\n]*+")++(?!")'
_NUMBER = re.compile(rb'[\s"]*([-+]?[\d.,]*\d(e[-+]?\d+)?|na|nan|)[\s"]*', re.IGNORECASE)
_QUOTE_ADVICE = 'Close or remove it. A quote that is part of a cell is written twice, inside quotes: "5"" pipe".'


class Lines(NamedTuple):
    """Whole records."""

    first: int  # the number of the first line, counting from 1
    text: bytes


class _Patterns(NamedTuple):
    cell: re.Pattern[bytes]
    record: re.Pattern[bytes]
    sound_record: re.Pattern[bytes]  # each quoted cell is closed, and at its end if it has several lines
    single_lines: re.Pattern[bytes]  # stops at the first quote that is still open at the end of its line


@cache
def _patterns(separator: bytes) -> _Patterns:
    ends = re.escape(separator) + rb"\r\n"
    cell = rb"(?:%s)?+[^%s]*+" % (_QUOTED, ends)
    # A quote opens a cell only at its start. Elsewhere it is text, as in 5" pipe.
    closed = rb'(?<![^%s])%s|(?<=[^%s])"' % (ends, _QUOTED_IN_LINE, ends)
    padding = b"" if separator == b" " else b" *+"
    sound = rb'(?>%s%s(?![^%s])|(?:%s|(?!"))[^%s]*+)' % (_QUOTED, padding, ends, _QUOTED_IN_LINE, ends)

    def record_of(one: bytes) -> re.Pattern[bytes]:
        return re.compile(rb"(%s(?:%s%s)*+)(?:\r\n?|\n|\Z)" % (one, re.escape(separator), one))

    return _Patterns(
        re.compile(rb"(%s)%s" % (cell, re.escape(separator))),
        record_of(cell),
        record_of(sound),
        re.compile(rb'(?:[^"]*+(?:%s))*+[^"]*+' % closed),
    )


def records(lines: Lines, separator: bytes) -> Iterator[Lines]:
    """Each record that is not blank, without its line end."""
    number = lines.first
    for match in _patterns(separator).record.finditer(lines.text):
        if match[1].strip(separator + b' \t"\x1a'):
            yield Lines(number, match[1])
        number += count_lines(match[1]) + 1


def cells(record: bytes, separator: bytes) -> list[bytes]:
    """A record's cells, with their quotes."""
    return _patterns(separator).cell.findall(record + separator) if b'"' in record else record.split(separator)


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def whole_lines(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """The same bytes, cut at line ends."""
    rest = b""
    for chunk in chunks:
        if end := chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1:
            yield rest + memoryview(chunk)[:end]
            rest = b""
        if len(rest := rest + chunk[end:]) > MAX_RECORD_BYTES:
            raise InputError(f"{name} has a line of over {MAX_RECORD_BYTES >> 20} MB, so it is not a table.")
    if rest:
        yield rest + b"\n"


def whole_records(blocks: Iterable[bytes], first: int, separator: bytes, width: int, name: str) -> Iterator[Lines]:
    """Blocks of whole lines, cut again so that none ends inside quotes. `width` is the header's number of cells."""
    rest = b""
    for block in blocks:
        text = rest + block
        ends = _line_ends(text)
        plain = b'"' not in text or _quotes_pair_up(text, separator, ends)
        length = len(text) if plain else _closed_length(Lines(first, text), separator, width, name)
        yield Lines(first, text[:length])
        first, rest = first + int(np.searchsorted(ends, length)), text[length:]
        if len(rest) > MAX_RECORD_BYTES:
            break
    if rest:
        within = f" within {MAX_RECORD_BYTES >> 20} MB" if len(rest) > MAX_RECORD_BYTES else ""
        raise InputError(f"Line {first:,} of {name} opens a quote that is not closed{within}. {_QUOTE_ADVICE}")


def _line_ends(text: bytes) -> Integers:
    codes = np.frombuffer(text, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in text:
        ends |= (codes == ord("\r")) & ~np.append(ends[1:], False)
    return np.flatnonzero(ends)


def _quotes_pair_up(text: bytes, separator: bytes, line_ends: Integers) -> bool:
    """The usual case, at the speed of NumPy: every other quote opens a cell or is doubled, and closes on its line."""
    codes = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    before = codes[quotes[::2] - 1]  # before the first byte comes the last, which ends a line
    return bool(
        np.isin(before, list(separator + b'\r\n"')).all() and not (np.searchsorted(quotes, line_ends) % 2).any()
    )


def _closed_length(lines: Lines, separator: bytes, width: int, name: str) -> int:
    """Where the last record with no open quote ends. Only records of several lines are looked at one by one."""
    patterns, text, done = _patterns(separator), lines.text, 0
    while (quote := _end(patterns.single_lines, text, done)) < len(text):
        start = max(text.rfind(b"\n", done, quote) + 1, text.rfind(b"\r", done, quote) + 1, done)
        if sound := patterns.sound_record.match(text, start):
            record, done = sound[1], sound.end()
            if not _holds_rows(record, separator, width):
                continue
        else:
            record = text[start : _end(patterns.record, text, start)].rstrip(b"\r\n")
            if any(cell.startswith(b'"') and not re.match(_QUOTED, cell) for cell in cells(record, separator)):
                return start
        first = lines.first + count_lines(text[:start])
        raise InputError(
            f"Line {first:,} of {name} opens a quote that runs on to line {first + count_lines(record):,}, which "
            f"would make those rows one. {_QUOTE_ADVICE}"
        )
    return len(text)


def _end(pattern: re.Pattern[bytes], text: bytes, start: int) -> int:
    match = pattern.match(text, start)
    assert match is not None
    return match.end()


def _holds_rows(record: bytes, separator: bytes, width: int) -> bool:
    """Two stray quotes, such as ditto marks, make a valid cell of the rows between them.

    A cell of prose differs: no two of its lines have the header's width and a number in the same place.
    """
    if record.count(separator) < 2 * (width - 1):
        return False
    opened = separator.join(cell.rstrip()[1:-1] if count_lines(cell) else cell for cell in cells(record, separator))
    numbers = [
        {at for at, cell in enumerate(row) if _NUMBER.fullmatch(cell)}
        for line in opened.splitlines()
        if len(row := cells(line, separator)) == width
    ]
    return any(one & other or not one | other for one, other in pairwise(numbers))
