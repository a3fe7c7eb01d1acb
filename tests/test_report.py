import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import mcqr_dist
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
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True] * 5
        assert page.locator("script").count() == 0
        assert page.get_by_role("cell", name=NAME, exact=True).count() == 2
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]


@pytest.mark.parametrize(("d", "panels"), [(1, 2), (2, 3), (5, 11)])
def test_plot_draws_each_response_and_pair(d, panels, tmp_path):
    data = draw(400, d=d)[:2]
    fit = mcqr_dist.fit(data)
    figure = fit.plot(data)
    figure.savefig(tmp_path / "plot.png")
    assert len(figure.axes) == panels
    assert figure.axes[0].lines[-1].get_xdata().tolist() == fit.coef[0].tolist()
