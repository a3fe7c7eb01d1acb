import json
import re
import time

import numpy as np
import pandas as pd
import pytest
import zarr
from formulaic import model_matrix

import mcqr_dist
from mcqr_dist import InputError
from mcqr_dist.data.formulas.encoding import Encoding
from mcqr_dist.data.formulas.syntax import parse_formula
from tests.support import make_table

TABLE = make_table(300).assign(h=lambda table: table["day"] % 3)


def matrix(formula, tmp_path, table=TABLE):
    mcqr_dist.convert(table, tmp_path / "t.zarr", formula)
    x = zarr.open_group(tmp_path / "t.zarr")["X"]
    return pd.DataFrame(x[:], columns=x.attrs["columns"])


@pytest.mark.parametrize(
    "right",
    [
        "x * g",
        "g * C(h)",
        "g:C(h)",
        "x:g",
        "g / x",
        "(x + size + g) ** 2",
        "C(g, contr.treatment(base='west'))",
        "center(x) + scale(log(size)) + center(center(x) ** 2)",
        "poly(x, 3) + np.sqrt(size):g",
        "(x + g + C(h)) ^ 3 - x:g - g:C(h):x",
        "1 + (g + C(h)) / (x + size)",
        "x / g + day * (size + g) - day",
        "I(x ** 2 / (1 + size)) + {x * size}",
    ],
)
def test_the_design_matrix_is_formulaics(right, tmp_path):
    expected = model_matrix(right, TABLE).drop(columns="Intercept")
    pd.testing.assert_frame_equal(matrix(f"y1 ~ {right}", tmp_path), pd.DataFrame(expected), check_dtype=False)


def test_constants_come_from_the_whole_table(tmp_path):
    table = make_table(150_000).sort_values("x").assign(x=lambda table: table["x"] + 1e9)
    found = matrix("y1 ~ scale(x)", tmp_path, table)["scale(x)"]
    np.testing.assert_allclose(found, (table["x"] - table["x"].mean()) / table["x"].std(), atol=1e-5)


def test_the_full_stop_dates_comparisons_and_dotted_names(tmp_path):
    dates = pd.Timestamp("1970-01-11") + pd.to_timedelta(TABLE["day"], "D")
    table = TABLE.assign(when=dates, **{"a.b": TABLE["size"]})
    found = matrix("y1 ~ days(when) + log(a.b) + I(x > 0) + I(g == 'west') + C(h, reference=2)", tmp_path, table)
    columns = [
        TABLE["day"] + 10,
        np.log(TABLE["size"]),
        TABLE["x"] > 0,
        TABLE["g"] == "west",
        TABLE["h"] == 0,
        TABLE["h"] == 1,
    ]
    np.testing.assert_allclose(found, np.column_stack(columns))
    fit = mcqr_dist.fit(TABLE, "y1 + log(size) ~ . - g - y2", groups="day")
    assert fit.covariates == ["x", "h"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y1 + x", "responses ~ covariates"),
        ("~ x", "no response"),
        ("y1 ~ x - 1", "intercept is always fitted"),
        ("y1 ~ x +", "cannot be understood"),
        ("y1 ~ x | g | h", "may have one"),
        ("y1 ~ y1 + x", "both sides"),
        ("C(g) ~ x", "one column of numbers"),
        ("g ~ x", "g must hold numbers"),
        ("y1 ~ C(g, reference='up')", "no level 'up'"),
        ("y1 ~ C(g, contr.sum)", "cannot be understood|other than treatment"),
        ("y1 ~ tan(x)", "not allowed"),
        ("y1 ~ poly(x, 500)", "degree from 1 to 10"),
        ("y1 ~ C(x):C(size)", "limit is 1,000"),
    ],
)
def test_a_bad_formula_is_explained(formula, message):
    with pytest.raises(InputError, match=message):
        mcqr_dist.fit(TABLE, formula)


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("y1 ~ x + x^2", "I(x**2)"),
        ("y1 ~ x + x**2", "I(x**2)"),
        ("y1 ~ x + log(size)^3", "I(log(size)**3)"),
        ("y1 ~ size**0.5", "I(size**0.5)"),
        ("y1 ~ x + x*x", "I(x * x)"),
        ("y1 ~ x + x:x", "I(x * x)"),
        ("y1 ~ x * (x + size)", "I(x * (x + size))"),
        ("y1 ~ x / size", "I(x / size)"),
        ("y1 ~ (x + day) / size", "I((x + day) / size)"),
        ("y1 ~ 1 / size", "I(1 / size)"),
        ("y1 ~ 2 * x", "I(2 * x)"),
        ("y1 ~ x + 2", "I(x + 2)"),
        ("y1 ~ x - size", "I(x - size)"),
        ("y1 ~ day + (x - size)", "I(x - size)"),
        ("y1 ~ size + x - size", "I(x - size)"),
        ("y1 ~ -x + size", "I(- x)"),
        ("y1 ~ . - log(size)", "removes no term"),
        ("y1 ~ . - sise", "Did you mean size?"),
        ("y1 ~ 0 + x", "intercept is always fitted"),
        ("y1 ~ x + 0", "intercept is always fitted"),
        ("y1 ~ -1 + x", "intercept is always fitted"),
        ("y1 ~ x %in% g", "g / x"),
        ("y1 ~ x + (1 | g)", "--groups"),
        ("Y1 ~ x + y1", "both sides"),
        ("y1 - y2 ~ x", "I(y1 - y2)"),
        ("-y1 ~ x", "I(- y1)"),
        ("y1^2 ~ x", "I(y1**2)"),
        ("y2 + y1 / size ~ x", "I(y1 / size)"),
        ("y1 * y2 ~ x", "I(y1 * y2)"),
        ("y1 ~ I(x^2)", "Write I(x**2)"),
        ("y1 ~ factor(day)", "Write C(day)"),
        ("y1 ~ as.factor(day)", "Write C(day)"),
        ("y1 ~ ns(x, 4)", "Write cr(x, df=5)"),
        ("cbind(y1, y2) ~ x", "Write y1 + y2"),
    ],
)
def test_a_formula_that_would_not_mean_what_it_says_is_refused_with_one_that_does(formula, advice):
    with pytest.raises(InputError, match=re.escape(advice)):
        mcqr_dist.fit(TABLE, formula)


def test_a_minus_sign_matches_names_as_other_terms_do(tmp_path):
    table = TABLE.rename(columns=str.upper)
    assert list(matrix("y1 ~ . - y1 - y2 - g - day - h + size", tmp_path, table)) == ["X", "SIZE"]


def test_an_ordered_categorical_keeps_its_order(tmp_path):
    levels = pd.Categorical.from_codes(TABLE["h"] + 1, ["none", "low", "mid", "high"], ordered=True)
    found = matrix("y1 ~ g + C(k, reference='mid')", tmp_path, TABLE.assign(g=levels, k=levels[::-1]))
    assert [name.partition("[T.")[2] for name in found] == ["mid]", "high]", "low]", "high]"]
    np.testing.assert_array_equal(found["g[T.high]"], TABLE["h"] == 2)


WIDE = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (40, 61)), columns=["y", *(f"x{j}" for j in range(60))])


@pytest.mark.parametrize(
    "right",
    [
        "(.)**4",
        "((x1+x2+x3)**20)",
        "((.)**2)**4",
        ".*.*.*.",
        "*".join(WIDE.columns[1:]),
        ":".join(f"C(x{j})" for j in range(30)),
        " + ".join(":".join(f"C(x{j})" for j in range(first, first + 9)) for first in range(50)),
    ],
    ids=lambda right: right[:16],
)
def test_a_formula_that_explodes_is_refused_at_once(right):
    start = time.process_time()
    with pytest.raises(InputError, match="limit is 1,000|go up to 4"):
        mcqr_dist.fit(WIDE, f"y ~ {right}")
    assert time.process_time() - start < 1


def test_a_sum_of_a_thousand_names_is_understood():
    names = [f"x{j}" for j in range(1000)]
    assert parse_formula("y ~ " + " + ".join(names)).columns() == ["y", *names]


def test_a_test_shows_its_equations_and_a_bare_name_is_the_main_effect():
    fit = mcqr_dist.fit(TABLE, "y1 ~ x + size + C(g) * C(h, reference=1)")
    total, joint = fit.test("x + size"), fit.test("x, size")
    assert (total.df, total.equations) == (1, ["y1[x] + y1[size] = 0"])
    assert (joint.df, joint.equations) == (2, ["y1[x] = 0", "y1[size] = 0"])
    assert "y1[x] + y1[size] = 0" in str(total)
    assert fit.test("x = 2*size + 1").equations == ["y1[x] - 2*y1[size] = 1"]
    assert fit.test("g").equations == ["y1[C(g)[T.north]] = 0", "y1[C(g)[T.west]] = 0"]
    assert fit.test("h").df == fit.test("C(h)").df == 2


@pytest.mark.parametrize("code", ["open({path!r}, 'w')", "I(x.to_csv({path!r}))", "np.save({path!r}, x)"])
def test_neither_a_formula_nor_a_saved_one_runs_code(code, tmp_path):
    code = code.format(path=str(tmp_path / "made"))
    with pytest.raises(InputError, match="not allowed"):
        mcqr_dist.fit(TABLE, f"y1 ~ {code}")
    saved = json.loads(mcqr_dist.fit(TABLE, "y1 ~ log(size)").to_json())["encoding"]
    saved["variables"][1]["text"] = code
    with pytest.raises(InputError, match="not allowed"):
        Encoding.from_dict(saved)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("form", ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y"])
def test_dates_in_any_spelling_that_has_one_reading(form, tmp_path):
    dates = pd.Timestamp("1970-01-11") + pd.to_timedelta(TABLE["day"], "D")
    found = matrix("y1 ~ days(when)", tmp_path, TABLE.assign(when=dates.dt.strftime(form)))
    np.testing.assert_array_equal(found["days(when)"], TABLE["day"] + 10)


def test_composed_and_decomposed_accents_are_one_level(tmp_path):
    table = TABLE.assign(g=np.resize(["caf\u00e9", "cafe\u0301", "tea"], len(TABLE)))
    assert list(matrix("y1 ~ g", tmp_path, table)) == ["g[T.tea]"]
