import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import mcqr_dist
from mcqr_dist.results import checks
from mcqr_dist.results.diagnostics import survey
from tests.support import draw, make_table, run

NAME = "<script>document.title='run'</script>$x^$"


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="needs chromium on PATH")
def test_the_report_renders_offline_and_names_stay_text(tmp_path):
    table = make_table(500).rename(columns={"x": NAME}).replace({"west": "<img src=x>"})
    table.to_csv(tmp_path / "t.csv")
    mcqr_dist.bootstrap(table, f"y1 + y2 ~ `{NAME}` + g", replicates=20, out=tmp_path / "fit.json")
    assert run("report", tmp_path / "fit.json", tmp_path / "t.csv", "--out", tmp_path / "report.html").returncode == 0
    with sync_playwright() as playwright:
        browser, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")), []
        page = browser.new_context(offline=True).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True] * 7
        assert page.locator("script").count() == 0
        coefficients = page.get_by_role("table").first  # the worst rows may name the covariate too
        assert coefficients.get_by_role("cell", name=NAME, exact=True).count() == 2
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]


@pytest.mark.parametrize(("d", "panels"), [(1, 2), (2, 3), (5, 11)])
def test_plot_draws_each_response_and_pair(d, panels, tmp_path):
    data = draw(400, d=d)[:2]
    fit = mcqr_dist.fit(data)
    figure = fit.plot(data)
    figure.savefig(tmp_path / "plot.png")
    assert len(figure.axes) == panels
    assert figure.axes[0].lines[-1].get_xdata().tolist() == fit.coef[0].tolist()


def test_one_wild_or_missing_interval_does_not_flatten_the_others():
    fit = mcqr_dist.fit(draw(400, p=4, d=1)[:2])
    stretch = np.array([0, 1e4, np.nan, 0])
    low, high = replace(fit, ci_lower=fit.ci_lower - stretch, ci_upper=fit.ci_upper + stretch).plot().axes[0].get_xlim()
    assert low < fit.ci_lower[0, [0, 3]].min() < fit.ci_upper[0, [0, 3]].max() < high
    assert high - low < 4 * np.abs(fit.coef).max()


def drawn(panels):
    figure = Figure()
    checks.draw_panels(figure, panels)
    return figure.axes


def line(axis, label):
    return next(line for line in axis.lines if line.get_label() == label).get_data()


def test_the_pictures_show_a_missing_curve_a_spline_and_the_worst_rows():
    table = make_table(4000)
    table["y"] = table["y2"] / 10 + table["x"] / 10 + np.cos(table["x"]) + table["day"] ** 2 / 400
    table.loc[77, "y"] = 1e6
    fit = mcqr_dist.fit(table, "y ~ cr(x, df=6) + day + g")
    rows = survey(fit, fit._apply(table), 5)

    _, by_day, _ = drawn(checks.against_covariates(fit, rows))
    day, median = line(by_day, "median")
    assert np.polyfit(day, median, 2)[0] == pytest.approx(1 / 400, rel=0.1)
    assert table.loc[77, "day"] in line(by_day, "set aside")[0]
    assert "77" in [text.get_text() for text in by_day.texts]
    assert by_day.get_ylim()[1] < 5

    x, curve = line(drawn(checks.splines(fit, rows))[0], "curve")
    middle = np.abs(x) < 2
    np.testing.assert_allclose(curve[middle], np.cos(x[middle]) - np.cos(table["x"]).mean(), atol=0.08)

    shares = line(drawn(checks.against_fitted(fit, fit._region, rows))[1], "in the 90% region")[1]
    inside = fit.in_region(table)[np.argsort(fit.predict(table)[:, 0])]
    np.testing.assert_allclose(shares, 100 * inside.reshape(5, -1).mean(axis=1))


@pytest.mark.parametrize(
    ("formula", "reference", "section"),
    [("y1 ~ bs(log(size), df=3) * g", None, "Splines"), ("y1 ~ x", "adaptive", "The learnt reference")],
)
def test_the_report_draws_what_the_model_has(formula, reference, section, tmp_path):
    table = make_table(300)
    mcqr_dist.fit(table, formula, reference=reference).report(table, tmp_path / "report.html")
    assert f"<h2>{section}</h2>" in (tmp_path / "report.html").read_text()
