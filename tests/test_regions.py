import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path as Outline
from scipy.stats import norm

import mcqr_dist
from mcqr_dist import InputError, MCQRWarning
from mcqr_dist.inference import calibration
from tests.support import draw, make_table, run


def fanned(n, seed=0):
    """The noise widens with a, which has no slope, and with the level of g. Its two parts are highly correlated."""
    rng = np.random.default_rng(seed)
    a, b, wide = rng.uniform(-1, 1, n), rng.normal(size=n), rng.random(n) < 0.3
    scale, noise = np.exp(a) * (1 + wide), rng.normal(size=(2, n))
    responses = {"y1": b + scale * noise[0], "y2": scale * (noise[0] + 0.2 * noise[1]) - b}
    return pd.DataFrame(responses | {"a": a, "b": b, "g": np.where(wide, "wide", "narrow"), "scale": scale})


NEW = fanned(20_000, seed=1)


@pytest.fixture(scope="module")
def fit():
    return mcqr_dist.fit(fanned(6000), "y1 + y2 ~ a + b + g")


def held(fit, x, y, level=0.9):
    lower, upper = fit.prediction_intervals(x, level)
    return (lower <= y) & (y <= upper)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_regions_and_intervals_hold_their_share_at_every_scale(fit, level):
    inside = np.column_stack([fit.in_region(NEW, level), held(fit, NEW, NEW[["y1", "y2"]].to_numpy(), level)])
    shares = pd.DataFrame(inside).groupby(pd.qcut(NEW["scale"], 5), observed=True).mean()
    np.testing.assert_allclose(shares, level, atol=0.04)


def test_intervals_are_near_the_true_quantiles(fit):
    lower, upper = fit.prediction_intervals(NEW)
    for end, chance in ((lower, 0.05), (upper, 0.95)):
        assert np.mean(np.abs((end[:, 0] - NEW["b"]) / NEW["scale"] - norm.ppf(chance))) < 0.12


def test_a_contour_outlines_the_region_at_its_row(fit):
    for at in (NEW["scale"].idxmin(), NEW["scale"].idxmax()):
        row, scale = NEW.loc[[at]], NEW.loc[at, "scale"]
        box = np.random.default_rng(0).uniform(-3, 3, (20_000, 2)) * scale
        trials = NEW.loc[[at] * len(box)].copy()
        trials[["y1", "y2"]] = fit.predict(row) + box
        inside = fit.in_region(trials)
        assert np.sum(Outline(fit.contours(at=row)[0]).contains_points(box) != inside) < 0.03 * inside.sum()
        assert 36 * inside.mean() == pytest.approx(np.pi * 0.2 * -2 * np.log(0.1), rel=0.35)  # the true ellipse
    for rows, cause in ((NEW[:2], "just one"), (NEW[:0], "one|no rows"), (NEW[:1].assign(a=np.nan), "missing value")):
        with pytest.raises(InputError, match=cause):
            fit.contours(at=rows)


def test_intervals_follow_a_curve_that_the_model_lacks():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, (13_000, 1))
    y = x**2 + 0.3 * rng.normal(size=x.shape)
    fit = mcqr_dist.fit((x[:3000], y[:3000]))
    lower, upper = fit.prediction_intervals(x[3000:])
    assert np.mean(upper - lower) == pytest.approx(0.6 * norm.ppf(0.95), rel=0.1)
    assert held(fit, x[3000:], y[3000:]).mean() == pytest.approx(0.9, abs=0.02)


def test_an_absurd_covariate_widens_nothing(fit):
    lower, upper = fit.prediction_intervals(pd.concat([NEW[:1].assign(a=a) for a in (1.0, 9999.0)]))
    np.testing.assert_allclose(*(upper - lower), rtol=0.1)


@pytest.mark.parametrize("noise", ["gaussian", "t2", "banana"])
def test_noise_that_ignores_x_gets_one_width_even_beside_a_far_cluster(noise):
    x, y, _ = draw(2000, noise=noise)
    x[:100] += 30
    fit = mcqr_dist.fit((x, y))
    lower, upper = fit.prediction_intervals(x)
    assert np.ptp(upper - lower, axis=0).max() < 1e-9
    assert fit.n_set_aside >= 100


@pytest.mark.parametrize(("n", "p", "repeats"), [(30, 3, 40), (172, 100, 6)])
def test_small_and_crowded_samples_hold_their_share_of_new_rows(n, p, repeats):
    shares = []
    for seed in range(repeats):
        x, y, _ = draw(n + 500, p, noise="gaussian", seed=seed)
        fit = mcqr_dist.fit((x[:n], y[:n]))
        shares.append([fit.in_region((x[n:], y[n:])).mean(), held(fit, x[n:], y[n:]).mean()])
    np.testing.assert_allclose(np.mean(shares, axis=0), 0.9, atol=0.03)


@pytest.mark.parametrize("kind", ["counts", "two values", "a third zeros"])
def test_tied_responses_are_held_at_least_as_often(kind):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(0, 2, 12_000), rng.integers(0, 3, 12_000)]).astype(float)
    mean = np.exp(x @ [0.8, 0.4])
    y = {
        "counts": rng.poisson(mean),
        "two values": rng.random(len(x)) < mean / 6,
        "a third zeros": rng.exponential(mean) * (rng.random(len(x)) > 1 / 3),
    }[kind].astype(float)[:, None]
    fit = mcqr_dist.fit((x[:3000], y[:3000]))
    assert min(held(fit, x[3000:], y[3000:]).mean(), fit.in_region((x[3000:], y[3000:])).mean()) > 0.87


def test_an_exact_response_gets_no_ramps_and_leaves_the_others_theirs():
    fit = mcqr_dist.fit(fanned(1000).eval("y2 = 3 * a - b"), "y1 + y2 ~ a + b")
    assert {ramp["response"] for ramp in fit.transport["interval_spread"]["ramps"]} == {0}


def test_without_covariates_the_interval_is_the_responses_quantiles(tmp_path):
    table = make_table(999)
    fit = mcqr_dist.fit(table, "y1 ~ 1")
    ends = np.hstack(fit.prediction_intervals(table[["x"]]))
    np.testing.assert_allclose(ends, np.tile(np.sort(table["y1"])[[49, 949]], (999, 1)), rtol=0.01)
    fit.report(table, tmp_path / "report.html")
    assert "against each covariate" not in (tmp_path / "report.html").read_text()


def test_weights_say_which_rows_the_intervals_describe():
    rng = np.random.default_rng(0)
    x, wide = rng.normal(size=(4000, 1)), np.arange(4000) % 2
    y = x + (rng.normal(size=4000) * (1 + 4 * wide))[:, None]
    lower, upper = mcqr_dist.fit((x, y), weights=np.where(wide, 1e-3, 1)).prediction_intervals(x)
    assert np.mean(upper - lower) == pytest.approx(2 * norm.ppf(0.95), rel=0.06)


def test_units_change_no_interval(fit):
    def rescaled(table):
        return table.assign(y1=1e9 * table["y1"], y2=1e-9 * table["y2"], a=1e6 + 1e3 * table["a"])

    other = mcqr_dist.fit(rescaled(fanned(6000)), "y1 + y2 ~ a + b + g")
    ends = np.array(other.prediction_intervals(rescaled(NEW))) / [1e9, 1e-9]
    np.testing.assert_allclose(ends, fit.prediction_intervals(NEW), atol=0.02)
    assert np.mean(other.in_region(rescaled(NEW)) == fit.in_region(NEW)) > 0.99


def test_too_few_rows_for_a_level_is_said_and_the_far_rows_still_come_first():
    x, y, _ = draw(12, 2, noise="gaussian")
    y[[5, 10]] += [[20, 22], [28, 26]]
    fit = mcqr_dist.fit((x, y), keep_all_rows=True)
    assert [item["row"] for item in fit.outliers((x, y), 2)] == [10, 5]
    assert np.flatnonzero(~fit.in_region((x, y))).tolist() == [5, 10]
    with pytest.warns(MCQRWarning, match="too few rows for a 90% interval: it takes 19, .* calibrated on 12"):
        fit.prediction_intervals(x)
    with pytest.warns(MCQRWarning, match="too few rows for a 95% region: it takes 19"):
        fit.in_region((x, y), 0.95)


def test_the_work_waits_until_it_is_needed_and_is_the_same_on_every_route(monkeypatch, tmp_path):
    with monkeypatch.context() as patched:
        patched.delattr(calibration, "learn_spread")
        fit = mcqr_dist.fit(fanned(1000), "y1 + y2 ~ a + b + g")
        fit.with_intervals(0.5).summary(), fit.test("a"), fit.predict(NEW)
        early = pickle.loads(pickle.dumps(fit))
    fit.save(tmp_path / "fit.json")
    for other in (early, pickle.loads(pickle.dumps(fit)), mcqr_dist.load(tmp_path / "fit.json")):
        assert other.to_dict() == fit.to_dict()
        np.testing.assert_array_equal(other.prediction_intervals(NEW), fit.prediction_intervals(NEW))
        np.testing.assert_array_equal(other.ranks(NEW), fit.ranks(NEW))


def test_predict_writes_the_intervals(fit, tmp_path):
    new = NEW[:50].drop(columns=["y1", "y2"])
    new.loc[3, "b"] = np.nan
    new.to_csv(tmp_path / "new.csv")
    fit.save(tmp_path / "fit.json")
    done = run("predict", tmp_path / "fit.json", tmp_path / "new.csv", "--out", tmp_path / "out.csv", "--level", 0.8)
    assert done.returncode == 0
    found = pd.read_csv(tmp_path / "out.csv")
    for side, ends in zip(("lower", "upper"), fit.prediction_intervals(new, 0.8), strict=True):
        np.testing.assert_allclose(found[[f"y1_{side}", f"y2_{side}"]], ends)
        assert np.flatnonzero(np.isnan(ends).any(axis=1)).tolist() == [3]


@pytest.mark.parametrize("damage", [{"variable": "c"}, {"variable": 2}, {"response": 2}, {"high": -1e9}])
def test_a_damaged_spread_is_refused(fit, damage, tmp_path):
    saved = fit.to_dict()
    saved["transport"]["spread"]["ramps"][0] |= damage
    (tmp_path / "fit.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match="damaged"):
        mcqr_dist.load(tmp_path / "fit.json").ranks(NEW)


def test_a_fit_of_format_1_says_that_it_has_no_intervals_and_still_reports(tmp_path):
    stored = Path(__file__).parent / "stored" / "1"
    old = mcqr_dist.load(stored / "fit.json")
    with pytest.raises(InputError, match="Fit it again"):
        old.prediction_intervals(stored / "table.csv")
    old.report(stored / "table.csv", tmp_path / "report.html")
    assert "coverage by fifths" in (tmp_path / "report.html").read_text()


def test_the_outlier_frame_keeps_the_users_index():
    table = make_table(300).rename(columns={"size": "distance"}).set_axis([f"case {i}" for i in range(300, 0, -1)])
    table.loc["case 299", "x"], table.loc["case 7", "y2"], table.loc["case 100", "y1"] = np.nan, 1e4, -500
    frame = mcqr_dist.fit(table, "y1 + y2 ~ x + distance").outlier_frame(table, 2)
    assert frame["response"].to_dict() == {"case 7": "y2", "case 100": "y1"}
    assert frame["distance_value"].equals(table.loc[frame.index, "distance"])
    pair = table[["x"]], table[["y1", "y2"]]
    assert mcqr_dist.fit(pair).outlier_frame(pair, 2).index.tolist() == ["case 7", "case 100"]
