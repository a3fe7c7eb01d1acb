"""Plain text for a terminal."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mcqr_dist.results.record import Outlier

FORMULA_START = r"[=@\t\r\n]|[-+].*[^\d.]"  # a plain signed number is harmless


def printable(text: object) -> str:
    """Text with its control characters spelt out, so that a name cannot steer a terminal or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def aligned(rows: Sequence[Sequence[str]], labels: int) -> str:
    """Rows in columns: the first `labels` to the left, the rest to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            c.ljust(w) if j < labels else c.rjust(w) for j, (c, w) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def rows_used(n_rows: int, n_dropped: int, dropped: Sequence[Mapping[str, object]], **_: object) -> str:
    causes = ", ".join(f"{item['column']} {item['reason']}: {item['rows']:,}" for item in dropped)
    return f"Rows: {n_rows:,} used" + (f", {n_dropped:,} left out ({causes})." if n_dropped else ".")


def inert(cell: str) -> str:
    """A CSV cell that a spreadsheet will show as text and not run as a formula."""
    return f"'{cell}" if re.match(FORMULA_START, cell) else cell


def csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    # The writer quotes only the line breaks that are in its terminator, which by default has both kinds.
    csv.writer(line).writerow(inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue().removesuffix("\r\n")


def outlier_cells(outliers: Sequence["Outlier"]) -> list[list[str]]:
    """A header and a row for each outlier, with its first dozen original values."""

    def shown(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    columns = list(outliers[0]["values"])[:12] if outliers else []
    rows = [["row", "at fault", "set aside", "residual", "rank", "distance", *columns]]
    for item in outliers:
        words = (item["row"], item["covariate"] or item["response"], "yes" if item["set_aside"] else "no")
        figures = (item["residuals"][item["response"]], round(item["rank"], 4), item["distance"])
        rows.append([*map(shown, (*words, *figures, *list(item["values"].values())[:12]))])
    return rows


def listed(names: list[str], most: int = 6) -> str:
    """The first few names, and a count of the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
