"""Tables of one fit and of several, read back as a user would read them."""

import csv
import io
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from mcqr_dist_cli.fitting import summary

import mcqr_dist
from tests.support import draw, make_table


@pytest.fixture(scope="module")
def fits():
    table = make_table(200)
    table.loc[:4, "size"], table.loc[7, "y1"] = np.nan, 1e6
    return [
        mcqr_dist.fit(table, "y1 ~ x"),
        mcqr_dist.fit(table, "y1 + y2 ~ x + log(size) + C(g, reference='north'):x", groups="day"),
    ]


def words(text):
    return " ".join(text.split())


def test_the_summary_keeps_what_a_reader_needs_and_the_solver_speaks_only_if_asked(fits):
    text = words(fits[1].summary())
    for fact in (
        "195 used, 5 left out",
        "gross errors: 1 of",
        fits[1].errors["description"],
        f"{fits[1].r_squared[1]:.3f}",
    ):
        assert fact in text
    assert not re.search("duality|moment|passes|CONVERGED", text)
    assert "duality gap" in words(fits[1].summary(verbose=True))
    assert "NOT CONVERGED" in replace(fits[1], converged=False).summary()


@pytest.mark.parametrize("unit", [1, 1e-200, 1e11])
def test_long_names_and_wide_numbers_fit_80_columns_and_lose_nothing(unit):
    x, y, _ = draw(100, p=2)
    fit = mcqr_dist.fit((pd.DataFrame(x, columns=["a" * 50, "b" * 200]), y * unit))
    for text in (fit.summary(verbose=True), mcqr_dist.table(*[fit] * 9, intervals=True)):
        assert max(map(len, text.splitlines())) <= 80
        assert "b" * 200 in "".join(text.split())
        numbers = np.array(re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", text), float)
        for estimate, error in zip(fit.coef.ravel(), fit.std_error.ravel(), strict=True):
            assert np.abs(numbers - estimate).min() < error / 50


def test_models_stand_side_by_side_with_gaps_where_one_lacks_a_term(fits):
    rows = pd.read_csv(io.StringIO(mcqr_dist.table(*fits, names=["a", "b"], format="csv")), index_col=[0, 1])
    for name, fit in zip("ab", fits, strict=True):
        own = fit.to_frame().set_index(["response", "term"])
        for column in ("estimate", "std_error", "ci_upper", "p_value"):
            np.testing.assert_allclose(rows.loc[own.index, f"{name}_{column}"], own[column])
        assert rows.loc[("y1", "(robust R-squared)"), f"{name}_estimate"] == pytest.approx(fit.r_squared[0])
    assert np.isnan(rows.loc[("y1", "log(size)"), "a_estimate"])
    text = words(mcqr_dist.table(fits[0], replace(fits[1], converged=False)))
    for fact in ("rows used 200 195", "yes NOT CONVERGED", fits[1].errors["description"], "do not compare"):
        assert fact in text


def test_titles_stay_text_in_every_format(fits):
    names = ["=1+1", "<b>|\\input{x}%\x1b"]
    text, sheet, markdown, latex = (
        mcqr_dist.table(*fits, names=names, format=style) for style in ("table", "csv", "markdown", "latex")
    )
    assert "\x1b" not in text + markdown + latex
    assert next(csv.reader(sheet.splitlines()))[2] == "'=1+1_estimate"
    assert "<b>" not in markdown
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines() if line.startswith("|")} == {5}
    assert r"\input" not in latex.partition(r"\end")[0]
    assert {line.count(" & ") for line in latex.splitlines() if line.endswith(r"\\")} == {3}


def test_the_command_names_models_by_their_files(fits, tmp_path):
    paths = [str(tmp_path / name) for name in ("small.json", "large.json")]
    for fit, path in zip(fits, paths, strict=True):
        fit.save(path)
    printed = CliRunner().invoke(summary, paths).stdout
    assert printed.split()[:3] == ["term", "small", "large"]
    assert printed.rstrip() == mcqr_dist.table(*paths)
    assert "Brackets hold 50% intervals." in CliRunner().invoke(summary, [*paths, "--level", "0.5"]).stdout
    bad_names = [(fits, {"names": names}) for names in (["a", "a"], "ab", 3)]
    for given, keywords in (([], {}), ([fits], {}), (fits, {"format": "html"}), *bad_names):
        with pytest.raises(mcqr_dist.InputError):
            mcqr_dist.table(*given, **keywords)
