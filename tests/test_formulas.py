import json

import numpy as np
import pandas as pd
import pytest
import zarr
from formulaic import model_matrix

import mcqr_dist
from mcqr_dist import InputError
from mcqr_dist.data.formulas.encoding import Encoding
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
        ("y1 ~ 1", "no covariates"),
        ("y1 ~ x +", "cannot be understood"),
        ("y1 ~ x | g", "cannot be understood"),
        ("y1 ~ y1 + x", "both sides"),
        ("C(g) ~ x", "one column of numbers"),
        ("g ~ x", "g must hold numbers"),
        ("y1 ~ C(g, reference='up')", "no level 'up'"),
        ("y1 ~ C(g, contr.sum)", "cannot be understood|other than treatment"),
        ("y1 ~ bs(x, 4)", "not allowed"),
        ("y1 ~ poly(x, 500)", "degree from 1 to 10"),
        ("y1 ~ C(x):C(size)", "limit is 1,000"),
    ],
)
def test_a_bad_formula_is_explained(formula, message):
    with pytest.raises(InputError, match=message):
        mcqr_dist.fit(TABLE, formula)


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
