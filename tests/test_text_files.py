"""Every line of a text file is used, counted as left out, or the cause of a refusal."""

import csv
import gc
import gzip
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

import mcqr_dist
from mcqr_dist import InputError
from mcqr_dist.data.tables import records, text
from tests.support import apart, make_table, run

TABLE = make_table(120)[["y1", "x", "g"]].round(4)
FORMULA = "y1 ~ x + g"
CLEAN = TABLE.to_csv(index=False)
GAPPED = TABLE.assign(x=TABLE["x"].mask(TABLE.index % 10 == 3), g=TABLE["g"].mask(TABLE.index % 10 == 4))


@pytest.fixture
def fit_text(tmp_path):
    def fit(content, formula=FORMULA, name="t.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return mcqr_dist.fit(tmp_path / name, formula, **options)

    return fit


@pytest.fixture(params=[2**22, 700], ids=["one block", "many blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", request.param)


def assert_same(fit, expected):
    assert (fit.n_rows, fit.n_dropped, fit.covariates) == (expected.n_rows, expected.n_dropped, expected.covariates)
    assert apart(expected, fit.coef) < 1e-6


def with_notes(notes, position=3, end="\n"):
    """The table with a column of notes, written as they are. `notes` maps line numbers to them."""
    lines = [line.split(",") for line in CLEAN.splitlines()]
    for number, cells in enumerate(lines, 1):
        cells.insert(position, notes.get(number, "note"))
    return end.join(map(",".join, lines)) + end


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=ascii)
@pytest.mark.parametrize("position", [0, 2, 3])
@pytest.mark.parametrize(
    ("notes", "message"),
    [
        ({51: '"tall'}, "Line 51 .* not closed"),
        ({121: '"tall'}, "Line 121 .* not closed"),
        ({42: '"', 102: '"'}, "Line 42 .* to line 102"),
        ({42: '"', 43: '"'}, "Line 42 .* to line 43"),
        ({42: '"tall', 60: 'six foot 2"'}, "Line 42 .* to line 60"),
        ({42: '"tall', 60: '"short"'}, "Line 42 .* to line 60"),
        ({9: '5" pipe', 80: "one,two"}, "Line 80 .* 5 fields where the header has 4"),
    ],
    ids=range(7),
)
def test_a_stray_quote_or_separator_is_refused_with_its_line(notes, message, position, end, fit_text):
    with pytest.raises(InputError, match=message):
        fit_text(with_notes(notes, position, end))


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("position", [0, 2, 3])
def test_quotes_that_hide_no_row_are_read(position, fit_text):
    notes = ['5" pipe', '"a ""b"", c"', '"Big" Al', '"Ann\n12 Main St, Flat B, Leeds, UK"', '"\n\n"', '""']
    content = with_notes({line: notes[line % 6] for line in range(2, 122)}, position)
    assert_same(fit_text(content), mcqr_dist.fit(TABLE, FORMULA))


def test_ditto_marks_are_found_beside_a_cell_that_holds_the_separator(fit_text):
    content = with_notes({}) + '1.5,2.5,"east, far","\n1.5,2.5,east,"\n'
    with pytest.raises(InputError, match="Line 122 .* to line 123"):
        fit_text(content)


def test_an_open_quote_is_refused_without_holding_the_rest_of_the_file(fit_text, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 2**18)
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 2**20)
    with pytest.raises(InputError, match="Line 51 .* not closed within 1 MB"):
        fit_text(with_notes({51: '"tall'}) + "1,2,east,note\n" * 200_000)


def test_records_are_cut_as_pythons_own_reader_cuts_them():
    rng, checked = np.random.default_rng(0), 0
    for _ in range(3000):
        content = "".join(rng.choice(list('ab,,""\n'), 14)) + "\n"
        expected = list(csv.reader(io.StringIO(content + "end\n")))
        try:
            list(records.whole_records([content.encode()], 1, b",", 99, "t"))
        except InputError as error:
            assert ("not closed" in str(error)) <= (expected[-1] != ["end"])
            continue
        assert expected.pop() == ["end"]
        found = records.records(records.Lines(1, content.encode()), b",")
        widths = [len(records.cells(record.text, b",")) for record in found]
        assert widths == [len(row) for row in expected if "".join(row).strip('",')]
        checked += 1
    assert checked > 1000


def test_arrow_is_handed_no_python_object(fit_text, monkeypatch):
    """Its threads may be the last to let go of one, which aborts or hangs the process at exit."""
    read_csv, held = pyarrow.csv.read_csv, []

    def watched(source, reading, parsing, converting):
        in_arrows_memory = pa.total_allocated_bytes() - before >= source.size()
        held.append((type(source), in_arrows_memory, parsing.invalid_row_handler))
        return read_csv(source, reading, parsing, converting)

    monkeypatch.setattr(pyarrow.csv, "read_csv", watched)
    gc.collect()
    before = pa.total_allocated_bytes()
    fit_text(gzip.compress(with_notes({2: "a" * 10**6}).encode()), name="t.csv.gz")
    assert {*held} == {(pa.BufferReader, True, None)}


def test_a_ragged_line_exits_with_status_2(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress((CLEAN + "1,2\n" + "1,2,east\n" * 10**6).encode(), 1))
    done = run("fit", tmp_path / "t.csv.gz", "--formula", FORMULA)
    assert (done.returncode, "Line 122" in done.stderr) == (2, True)


def r_table(separator):
    return TABLE.rename(str).to_csv(sep=separator, quoting=csv.QUOTE_NONNUMERIC, index_label=False)


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize(
    ("content", "options"),
    [
        (TABLE.to_string(index=False), {}),
        (TABLE.to_csv(index=False, sep="\t").replace("\t", " \t\t", 50), {"separator": "whitespace"}),
        (r_table(" "), {}),
        (r_table("\t"), {}),
        ("# " + TABLE.to_csv(index=False, sep=" "), {}),
        ("# " + CLEAN, {}),
        (TABLE.to_csv(), {}),
        (TABLE.to_csv(index=False, sep=":"), {"separator": ":"}),
        (TABLE.to_csv(index=False, sep="\t"), {"separator": "tab"}),
        (TABLE.to_csv(index=False, header=False, sep=";"), {"columns": ["y1", "x", "g"]}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.rstrip(), {}),
    ],
    ids=range(12),
)
def test_other_layouts_give_the_clean_result(content, options, fit_text):
    assert_same(fit_text(content, "y1 ~ .", **options), mcqr_dist.fit(TABLE, FORMULA))


def test_zstandard_is_read_and_refused_if_truncated(fit_text):
    packed = pa.compress(CLEAN.encode(), "zstd", asbytes=True)
    assert_same(fit_text(packed, name="t.csv.zst"), mcqr_dist.fit(TABLE, FORMULA))
    with pytest.raises(InputError, match="cannot be read"):
        fit_text(packed[:-20], name="t.csv.zst")


def test_a_long_cell_in_the_first_row_is_read(fit_text):
    assert fit_text(with_notes({2: '"' + "word, " * 300_000 + '"'})).n_rows == 120


def test_latin_1_needs_its_encoding(fit_text):
    content = CLEAN.replace("west", "vést").encode("latin-1")
    with pytest.raises(InputError, match="--encoding"):
        fit_text(content)
    assert fit_text(content, encoding="latin-1").covariates[-1] == "g[T.vést]"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (GAPPED.to_csv(index=False, na_rep=":"), {"missing": ":"}),
        (GAPPED.to_csv(index=False, na_rep="***").replace("***", "", 5), {"missing": ["***"]}),
        (GAPPED.fillna({"x": -200, "g": "?"}).to_csv(sep=";", decimal=","), {"missing": ["-200", "?"]}),
        (GAPPED.fillna({"x": -1e30}).to_csv(float_format="%G"), {"missing": "-1E+30"}),
        (GAPPED.to_csv(index=False, na_rep="NA", quoting=csv.QUOTE_ALL), {"missing": "NA"}),
        (GAPPED.to_csv(index=False, na_rep=" Null "), {}),
        (GAPPED.to_csv(index=False, sep=" "), {}),
    ],
    ids=range(7),
)
def test_gaps_are_left_out_however_they_are_marked(content, options, fit_text):
    assert_same(fit_text(content, **options), mcqr_dist.fit(GAPPED, FORMULA))


def test_a_quoted_na_is_a_level(fit_text):
    table = TABLE.replace("north", "NA")
    expected = mcqr_dist.fit(table, FORMULA)
    assert expected.n_rows == 120
    assert_same(fit_text(table.to_csv(quoting=csv.QUOTE_NONNUMERIC)), expected)
    assert_same(fit_text(CLEAN.replace("north", '"NA"')), expected)
    with pytest.raises(InputError, match="--missing NA if it is a gap"):
        fit_text(table.to_csv(quoting=csv.QUOTE_ALL))
    assert_same(fit_text(table.to_csv(quoting=csv.QUOTE_ALL), missing=""), expected)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
def test_codes_that_look_like_numbers_stay_apart(quoting, fit_text):
    table = TABLE.replace({"east": "250.1", "north": "250.10", "west": "0250"})
    table["plot"] = [f"1.{row % 40 + 1}" for row in table.index]
    fit = fit_text(table.to_csv(quoting=quoting), "y1 ~ x + C(g)", groups="plot")
    assert_same(fit, mcqr_dist.fit(table, "y1 ~ x + C(g)"))
    assert (len(fit.covariates), fit.errors["n_groups"]) == (3, 40)


@pytest.mark.usefixtures("blocks")
def test_3_and_3_point_0_are_never_merged_or_split_silently(fit_text):
    table = TABLE.assign(g=["3"] * 50 + ["4"] * 50 + ["3.0"] * 20)
    with pytest.raises(InputError, match="both 3 and 3.0"):
        fit_text(table.to_csv(), "y1 ~ C(g)")
    assert len(fit_text(table.to_csv(quoting=csv.QUOTE_NONNUMERIC), "y1 ~ C(g)").covariates) == 2
    floats = table.astype({"g": float}).to_csv(sep=";", decimal=",")
    assert fit_text(floats, "y1 ~ C(g)").covariates == ["C(g)[T.4]"]


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_point_that_may_group_thousands_needs_decimal(separator, fit_text):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"k": rng.integers(100, 5000, 100)})
    table["y"] = table["k"] // 100 + rng.integers(-3, 4, 100)
    content = table.assign(k=[f"{k:_}".replace("_", ".") for k in table["k"]]).to_csv(sep=separator, index=False)
    with pytest.raises(InputError, match="--decimal"):
        fit_text(content, "y ~ k")
    assert_same(fit_text(content, "y ~ k", decimal=","), mcqr_dist.fit(table, "y ~ k"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TABLE.to_csv(index=False, header=False), {}, "--columns"),
        (TABLE.to_csv(index=False, sep=":"), {}, "--separator"),
        (GAPPED.to_csv(na_rep="***"), {}, r"--missing '\*\*\*'"),
        (CLEAN.encode("utf-16"), {}, "--encoding"),
        (CLEAN.encode(), {"encoding": "utf-32"}, "is not utf-32 text"),
        (CLEAN, {"encoding": "rot13"}, "no --encoding 'rot13'"),
        (CLEAN, {"separator": "::"}, "--separator takes one"),
        (CLEAN, {"sheet": "a"}, "--sheet is for workbooks"),
        (CLEAN, {"columns": "y1,x,g,h"}, "Line 1 .* fields where the header has 4"),
        ("1.5,2.5,east\n" + CLEAN, {}, "rows of data above its header"),
        (GAPPED.to_string(index=False, na_rep=""), {}, "Line 5 .* 2 fields"),
    ],
    ids=range(11),
)
def test_a_refusal_names_the_way_out(content, options, message, fit_text):
    with pytest.raises(InputError, match=message):
        fit_text(content, **options)


NOTES = ["plain", "a, b", 'say "hi"', "two\nlines", "x;y\tz", '"', "", "café\r\nau lait", "NA"]
CODES = [["a", "b, c", 'd"e'], ["250.1", "250.10", "250.100"], ["1", "01", "1e0"], ["7", "7.0", "8"], ["NA", "EU"]]


def random_table(rng):
    n, codes = int(rng.integers(40, 90)), CODES[rng.integers(len(CODES))]
    table = pd.DataFrame({"y": rng.normal(size=n), "x": rng.normal(size=n).round(rng.integers(1, 9))})
    table["code"], table["note"] = rng.choice(codes, n), rng.choice(NOTES[: rng.integers(1, len(NOTES) + 1)], n)
    return table.mask(rng.random(table.shape) < rng.choice([0, 0.05]))[rng.permutation(table.columns)]


def test_random_tables_give_one_fit_from_every_format_or_a_refusal(fit_text, tmp_path, monkeypatch):
    formula, fitted = "y ~ x + C(code)", 0
    for seed in range(120):
        rng = np.random.default_rng(seed)
        table = random_table(rng)
        monkeypatch.setattr(text, "_BLOCK_BYTES", int(rng.choice([600, 2**22])))
        expected = mcqr_dist.fit(table, formula)
        assert (expected.n_rows, expected.n_rows + expected.n_dropped) == (
            len(table.dropna(subset=["y", "x", "code"])),
            len(table),
        )
        table.to_parquet(tmp_path / "t.parquet", row_group_size=25)
        assert_same(mcqr_dist.fit(tmp_path / "t.parquet", formula), expected)

        codes = {*table["code"]}
        # Unquoted, NA is a gap.
        quoting = int(rng.choice([csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL, csv.QUOTE_MINIMAL][: 3 - ("NA" in codes)]))
        style = {"sep": rng.choice(list(",;\t|")), "lineterminator": rng.choice(["\n", "\r\n"]), "quoting": quoting}
        lines = [table.iloc[[row]].to_csv(index=False, header=row == 0, **style) for row in range(len(table))]
        damages = rng.choice(["long", "short", "quote"], rng.choice([0, 0, 1, 2]))
        for damage, row in zip(damages, rng.permutation(len(table) - 1) + 1, strict=False):
            if damage == "quote":
                stray = table.iloc[[row]].assign(note="STRAY").to_csv(index=False, header=False, **style)
                lines[row] = stray.replace('"STRAY"', "STRAY").replace("STRAY", rng.choice(['"', '"tall', '5"']))
            else:
                columns = [*table.columns, "x"] if damage == "long" else ["y", "x", "code"]
                lines[row] = table.iloc[[row]][columns].to_csv(index=False, header=False, **style)
        try:
            fit = fit_text("".join(lines), formula)
        except InputError:
            assert len(damages) or (codes & {"NA", "7.0"} and quoting != csv.QUOTE_NONNUMERIC), seed
        else:
            assert_same(fit, expected)
            fitted += 1
    assert fitted > 40
