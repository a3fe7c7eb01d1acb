"""Text files and worksheets. Arrow parses blocks of whole records, which `records` has checked."""

import codecs
import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.csv

from mcqr_dist.data import storage
from mcqr_dist.data.rows import label_of
from mcqr_dist.data.streams import ahead
from mcqr_dist.data.tables import records
from mcqr_dist.data.tables.layout import ALIGNED, find_layout, find_notation, has_no_header, not_utf8, unpadded
from mcqr_dist.data.tables.table import GAPS, Run, Table, matching
from mcqr_dist.errors import InputError
from mcqr_dist.options import ReadOptions

_BLOCK_BYTES = 2**22
_NULLS = sorted({"NaN", *(case(gap) for gap in GAPS for case in (str.lower, str.upper, str.title))})
_Types = dict[str, pa.DataType]  # by the column's position
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def open_text(url: str, wanted: Sequence[str], reading: ReadOptions) -> Table:
    separator, encoding = reading.get("separator"), reading.get("encoding")
    if separator is not None:
        separator = _SEPARATOR_NAMES.get(separator, str(separator))
        if separator != ALIGNED and (len(separator.encode()) != 1 or separator in '"\r\n\0'):
            raise InputError(f"--separator takes one ASCII character, tab, space or {ALIGNED}, not {separator!r}.")
    try:
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise InputError(f"There is no --encoding {encoding!r}. Try latin-1, cp1252 or utf-16.") from error
    return _open(url, partial(_chunks, url, encoding), wanted, separator, reading)


def open_sheet(url: str, wanted: Sequence[str], reading: ReadOptions) -> Table:
    """A worksheet has titles, gaps and mixed columns as a text file has, so it is read as one."""
    from python_calamine import CalamineWorkbook

    with storage.reading(f"{url} cannot be read as a workbook"):
        filesystem, path = storage.filesystem_at(url)
        with filesystem.open(path, "rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        named = partial(book.get_sheet_by_name, load_merged_cells=False)
        if (sheet := reading.get("sheet")) is None:
            found = [name for name in book.sheet_names if named(name).height]
        else:
            found = matching(str(sheet), book.sheet_names)
        if len(found) != 1:
            cause = f"{len(found)} sheets with cells" if sheet is None else f"no sheet {sheet!r}"
            raise InputError(f"{url} has {cause}. Give --sheet one of {', '.join(book.sheet_names)}.")
        rows = named(found[0]).to_python(skip_empty_area=bool(reading.get("columns")))
    text = io.StringIO()
    csv.writer(text).writerows(map(label_of, row) for row in rows)
    content = text.getvalue().encode()
    return _open(url, lambda: [content], wanted, ",", reading)


def _chunks(url: str, encoding: str | None) -> Iterator[bytes]:
    """The file as UTF-8."""
    with storage.reading(f"{url} cannot be read as a table"):
        filesystem, path = storage.filesystem_at(url)
        zstandard = path.lower().endswith(".zst")  # fsspec would need one more package
        with filesystem.open(path, "rb", compression=None if zstandard else "infer") as file:
            stream = pa.CompressedInputStream(file, "zstd") if zstandard else file
            chunks = iter(partial(stream.read, _BLOCK_BYTES), b"")
            try:
                yield from map(str.encode, codecs.iterdecode(chunks, encoding)) if encoding else chunks
            except UnicodeError as error:
                raise InputError(f"{url} is not {encoding} text ({error}). Give another --encoding.") from error


def _open(
    name: str, chunks: Callable[[], Iterable[bytes]], wanted: Sequence[str], separator: str | None, reading: ReadOptions
) -> Table:
    def start() -> tuple[bytes, Iterator[bytes]]:
        blocks = records.whole_lines(chunks(), name)
        head = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        return (head if len(head) > _BLOCK_BYTES // 2 else head + next(blocks, b"")), blocks

    head = start()[0]
    if b"\0" in head:
        raise not_utf8(f"{name} has NUL bytes, so it")
    layout = find_layout(name, head, wanted, separator, list(reading.get("columns") or ()))
    delimiter, width = layout.delimiter.encode(), len(layout.header)

    def read(names: list[str], numeric: Sequence[str] = ()) -> Iterator[Run]:
        head, blocks = start()
        body = b"".join(head.splitlines(keepends=True)[layout.skipped_lines :])
        texts = (unpadded(block, layout.separator) for block in chain([body], blocks))
        checked = records.whole_records(texts, layout.skipped_lines + 1, delimiter, width, name)
        types = {str(layout.header.index(n)): pa.float64() if n in numeric else pa.string() for n in names}
        parse = partial(_parse_block, name, delimiter, width, types)
        return (dict(zip(names, arrays, strict=True)) for arrays in ahead(parse, checked) if arrays)

    advice = ""
    if has_no_header(layout):
        advice = " If the file has no header, name its columns with --columns."
    elif width == 1:
        advice = " If a character sets its cells apart, give it as --separator."
    columns = [column for column in layout.header if column]  # a row index is written with no name
    notation = find_notation(layout, wanted, reading.get("decimal"))
    read_numbers = read if notation.decimal == "." else None
    return Table(name, columns, read, notation=notation, costly=True, read_numbers=read_numbers, advice=advice)


def _parse_block(name: str, delimiter: bytes, width: int, types: _Types, lines: records.Lines) -> list[pa.Array]:
    as_text = dict.fromkeys(types, pa.string())  # for Cells, which knows more spellings of a number than Arrow
    for attempt in [types] if types == as_text else [types, as_text]:
        with suppress(pa.ArrowInvalid):
            return _parse(lines.text, delimiter, width, attempt)
    filled = list(records.records(lines, delimiter))  # a line of spaces has too few cells, but is no row
    for line in filled:
        if (count := len(records.cells(line.text, delimiter))) != width:
            raise InputError(
                f"Line {line.first:,} of {name} has {count} fields where the header has {width}: "
                f"{line.text.decode(errors='replace')[:120]!r}. Remove or mend it, or give the right --separator."
            )
    try:
        return _parse(b"\n".join(line.text for line in filled), delimiter, width, as_text)
    except pa.ArrowInvalid as error:
        raise not_utf8(name) if "UTF8" in str(error) else InputError(f"{name} cannot be read: {error}") from error


def _parse(text: bytes, delimiter: bytes, width: int, types: _Types) -> list[pa.Array]:
    if not text or text.isspace():
        return []
    # Arrow's threads may be the last to let go of the input. If Python owned it, that would abort or hang at exit.
    owned = pa.allocate_buffer(len(text))
    memoryview(owned).cast("B")[:] = text
    table = pyarrow.csv.read_csv(
        pa.BufferReader(owned),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=[*map(str, range(width))]),
        pyarrow.csv.ParseOptions(delimiter=delimiter.decode(), newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            check_utf8=not text.isascii(),
            include_columns=list(types),
            column_types=types,
            null_values=_NULLS,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
