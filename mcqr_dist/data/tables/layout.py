"""What the start of a text file shows: its separator, its header and how it writes cells."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mcqr_dist.data.tables.records import Lines, cells, count_lines, records
from mcqr_dist.data.tables.table import GROUPED_OR_DECIMAL, Notation, fold, matching
from mcqr_dist.errors import InputError

ALIGNED = "whitespace"  # the separator that is any run of spaces and tabs

_SEPARATORS = (",", ";", "\t", "|", " ", ALIGNED)
_HEAD_BYTES = 2**20
_HEAD_ROWS = 1000
_TITLE_ROWS = 100

_Row = list[str]  # cells with their quotes


class Layout(NamedTuple):
    separator: str
    skipped_lines: int  # up to and including the header
    header: list[str]
    titles: list[_Row]
    rows: list[_Row]

    @property
    def delimiter(self) -> str:
        """The character between cells, after `unpadded`."""
        return " " if self.separator == ALIGNED else self.separator


def unpadded(text: bytes, separator: str) -> bytes:
    """Aligned columns with one space between them. Labels have their spacing evened out in any case."""
    return b"".join(b" ".join(line.split()) + b"\n" for line in text.splitlines()) if separator == ALIGNED else text


def find_layout(name: str, head: bytes, wanted: Sequence[str], separator: str | None, columns: list[str]) -> Layout:
    """Choose the separator and line that name most of the wanted columns, and that the rows below fit best."""
    folded = {fold(column) for column in wanted}

    def fit(layout: Layout) -> tuple[int, bool]:
        regular = all(len(row) == len(layout.header) for row in layout.rows[:2])
        return len(folded & {*map(fold, layout.header)}), regular

    def rank(layout: Layout) -> tuple[int, bool, bool, bool, int]:
        several = len(layout.header) > 1
        fitting = sum(len(row) == len(layout.header) for row in layout.rows)
        return *fit(layout), several, several and layout.delimiter != " ", fitting

    head = b"".join(head.splitlines(keepends=True)[: 4 * _HEAD_ROWS])
    options = [separator] if separator else _SEPARATORS
    firsts = (max(_layouts(head, option, columns), key=fit, default=None) for option in options)
    best = max(filter(None, firsts), key=rank, default=None)
    if best is None or not best.rows:
        raise InputError(f"{name} has no rows below a header.")
    named = fit(best)[0]
    if "\ufffd" in "".join(best.header) and named < len(folded):
        raise not_utf8(f"The header of {name}")
    if named and any(shape := _numeric(best.rows[0])) and shape in map(_numeric, best.titles):
        raise InputError(
            f"{name} has rows of data above its header, which is line {best.skipped_lines:,}. Was the file sorted? "
            "Move the header to the top, or remove those lines."
        )
    return best


def not_utf8(what: str) -> InputError:
    return InputError(f"{what} is not UTF-8 text. Give its --encoding, such as latin-1, cp1252 or utf-16.")


def _layouts(head: bytes, separator: str, columns: list[str]) -> Iterator[Layout]:
    """The table under each line that could be its header."""
    delimiter = b" " if separator == ALIGNED else separator.encode()
    rows, ends, size = list[_Row](), list[int](), 0
    for record in records(Lines(1, unpadded(head, separator)), delimiter):
        rows.append([cell.decode(errors="replace").strip() for cell in cells(record.text, delimiter)])
        ends.append(record.first + count_lines(record.text))
        if len(rows) == _HEAD_ROWS or ((size := size + len(record.text)) > _HEAD_BYTES and len(rows) > 2):
            break
    if columns:
        yield Layout(separator, 0, columns, [], rows)
        return
    for at, row in enumerate(rows[:_TITLE_ROWS]):
        header, below = [*map(_unquoted, row)], rows[at + 1 :]
        layout = Layout(separator, ends[at], header, rows[:at], below)
        if _has_row_names(row, below):
            yield layout._replace(header=["", *header])
        elif header[0] == "#" and below and len(below[0]) == len(header) - 1:  # as numpy.savetxt writes it
            yield layout._replace(header=header[1:])
        else:
            yield layout
            if header[0].startswith("# "):
                yield layout._replace(header=[header[0][2:], *header[1:]])


def _has_row_names(header: _Row, rows: list[_Row]) -> bool:
    """R's write.table quotes a name before each row, and gives that column no heading."""
    if not rows or not all(cell.startswith('"') for cell in header):
        return False
    # A separator at the end of each line, or the space in an unquoted date and time, also makes one cell more.
    named = all(len(row) == len(header) + 1 and row[0].startswith('"') and row[-1] for row in rows[:2])
    unquoted = [cell for cell in rows[0] if not cell.startswith('"')]
    return named and bool(unquoted) and not any(":" in cell for cell in unquoted)


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _numeric(row: _Row) -> list[bool]:
    return [bool(re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", _unquoted(cell))) for cell in row]


def has_no_header(layout: Layout) -> bool:
    return any(_numeric(layout.header)) and _numeric(layout.header) == _numeric(layout.rows[0])


def find_notation(layout: Layout, wanted: Sequence[str], decimal: str | None) -> Notation:
    rows = [row for row in layout.rows if len(row) == len(layout.header)]
    by_column = dict(zip(layout.header, zip(*rows, strict=True), strict=False))
    quotes = {name: {cell[0] == '"' for cell in column if cell} for name, column in by_column.items()}
    all_quoted = bool(rows) and not any(False in seen for seen in quotes.values()) and any(_numeric(rows[0]))
    # R leaves NA unquoted among quoted text.
    bare = {
        name
        for name in layout.header
        if all_quoted or not all(cell[:1] == '"' or cell in ("", "NA") for cell in by_column.get(name) or ["?"])
    }
    notation = Notation(bare=frozenset(bare), all_quoted=all_quoted)
    if decimal:
        return notation._replace(decimal=decimal, thousands="." if decimal == "," else ",")
    used = [cell for want in wanted for name in matching(want, list(by_column)) for cell in by_column[name]]
    if marks := _marks(used) or _marks([cell for row in rows for cell in row]):
        return notation._replace(decimal=marks[0], thousands=marks[1])
    return notation if layout.separator == "," else notation._replace(decimal=None)


def _marks(column: list[str]) -> tuple[str, str | None] | None:
    """The decimal mark and the thousands one, going by the numbers that can be read in only one way."""
    votes, numbers = {}, [cell for cell in map(_unquoted, column) if not re.fullmatch(GROUPED_OR_DECIMAL, cell)]
    for mark, other in (".,", ",."):
        decimal = re.compile(rf"[-+]?(\d*|\d{{1,3}}([{other}]\d{{3}})+)[{mark}]\d+([eE][-+]?\d+)?")
        votes[mark] = sum(bool(decimal.fullmatch(cell)) for cell in numbers)
    if not any(votes.values()):
        return None
    decimal_mark, other_mark = sorted(votes, key=votes.__getitem__, reverse=True)
    return decimal_mark, None if votes[other_mark] else other_mark
