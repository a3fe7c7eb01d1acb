import numpy as np
import pytest

import mcqr_dist
from mcqr_dist import InputError
from tests.support import apart, make_table

TABLE = make_table(900).assign(
    twice=lambda table: 2 * table["x"] + 1,
    season=lambda table: table["day"] // 10,
    late=lambda table: np.where((table["day"] > 20) & (table["g"] != "west"), "yes", "no"),
)


@pytest.mark.parametrize(
    ("formula", "reduced", "note"),
    [
        ("y1 ~ x + twice + size", "y1 ~ x + size", "twice. It is a linear function of x."),
        ("y1 ~ season + x + C(day)", "y1 ~ x + C(day)", "season. It is constant within C(day)."),
        ("y1 ~ C(season) + x + C(day)", "y1 ~ x + C(day)", "C(season). It is constant within C(day)."),
        (
            "y1 ~ g * late",
            "y1 ~ g + late + I((g == 'north') * (late == 'yes'))",
            "g[T.west]:late[T.yes]. It is the same",
        ),
    ],
)
def test_a_redundant_column_is_dropped_and_named_in_a_line(formula, reduced, note, tmp_path):
    mcqr_dist.convert(TABLE, tmp_path / "t.zarr", formula)
    mcqr_dist.fit(tmp_path / "t.zarr", out=tmp_path / "fit.json")
    fit, expected = mcqr_dist.load(tmp_path / "fit.json"), mcqr_dist.fit(TABLE, reduced)
    assert sum(line.startswith(f"Dropped from the model: {note}") for line in fit.notes) == 1
    assert apart(expected, fit.coef) < 0.05
    np.testing.assert_allclose(fit.least_squares, expected.least_squares, atol=1e-8)
    np.testing.assert_allclose(fit.predict(TABLE), expected.predict(TABLE), atol=0.02)
    np.testing.assert_allclose(fit.predict(tmp_path / "t.zarr"), fit.predict(TABLE))


def test_arrays_have_no_formula_to_mend_so_they_are_refused():
    with pytest.raises(InputError, match="twice is a linear function of x and"):
        mcqr_dist.fit((TABLE[["x", "size", "twice"]], TABLE["y1"]))


def test_an_integer_column_name_is_not_read_into_a_constant():
    fit = mcqr_dist.fit((TABLE[["x", "size", "day"]].set_axis(range(3), axis=1), TABLE["y1"]))
    assert fit.test("y1[1] = 2").statistic == pytest.approx(((fit.coef[0, 1] - 2) / fit.std_error[0, 1]) ** 2)
