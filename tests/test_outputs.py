"""An output harms no input and no unrelated file, and one run owns a checkpoint."""

import csv
import io
import os
import shutil

import numpy as np
import pytest
import zarr

import mcqr_dist
from mcqr_dist import InputError
from mcqr_dist.results.checkpoints import Checkpoint
from tests.support import draw, make_table, run, write_store

TABLE, FORMULA = make_table(80), "y1 ~ x"


@pytest.fixture(scope="module")
def fit():
    return mcqr_dist.fit(TABLE, FORMULA)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    TABLE.to_csv("v.csv", index=False)
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def no_work(progress):
    raise AssertionError(f"The work began: {progress}")


@pytest.mark.parametrize(
    "data", ["v.csv", "~/v.csv", "file://{}/v.csv", "simplecache::file://{}/v.csv", "soft", "hard"]
)
def test_no_spelling_of_an_input_is_overwritten(data, folder, fit):
    (folder / "soft").symlink_to("v.csv")
    (folder / "hard").hardlink_to("v.csv")
    data, before = data.format(folder), contents(folder)
    for attempt in (
        lambda: mcqr_dist.fit(data, FORMULA, out="v.csv", progress=no_work),
        lambda: mcqr_dist.bootstrap(data, FORMULA, replicates=4, out="~/v.csv", progress=no_work),
        lambda: fit.write_predictions(data, "v.csv", progress=no_work),
        lambda: fit.report(data, "soft", progress=no_work),
    ):
        with pytest.raises(InputError, match="over or into the input"):
            attempt()
    assert contents(folder) == before


def test_nothing_is_written_into_a_store_or_folder_or_over_an_earlier_result_in_use(folder, fit):
    store = write_store(folder / "d.zarr", *draw(50)[:2])
    (folder / "parts").mkdir()
    TABLE.to_parquet("parts/0.parquet")
    fit.write_predictions(TABLE, "p.parquet")
    (folder / "linked").mkdir()
    (folder / "linked/0.parquet").symlink_to(folder / "p.parquet")
    mcqr_dist.bootstrap(TABLE, FORMULA, replicates=4, out="boot.json")
    np.save("u.npy", np.linspace(-1, 1, 8)[:, None])
    before, group = contents(folder), zarr.open_group(store)
    for attempt in (
        lambda: mcqr_dist.fit(store, out="d.zarr/fit.json"),
        lambda: mcqr_dist.fit(group, out="d.zarr/X/fit.json"),
        lambda: mcqr_dist.fit((group["X"], group["Y"]), out="d.zarr/fit.json"),
        lambda: mcqr_dist.fit(TABLE, FORMULA, reference="u.npy", out="u.npy"),
        lambda: mcqr_dist.bootstrap(TABLE, from_fit="boot.json", replicates=4, out="boot.json"),
        lambda: mcqr_dist.merge("boot.json", out="boot.json"),
        lambda: fit.write_predictions("parts", "parts/1.parquet"),
        lambda: fit.write_predictions("p.parquet", "p.parquet"),
        lambda: fit.write_predictions("linked", "p.parquet"),
    ):
        with pytest.raises(InputError, match="over or into the input"):
            attempt()
    assert contents(folder) == before


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_file_is_replaced_only_by_an_output_of_its_own_kind(suffix, folder, fit):
    writers = {
        "fit": fit.save,
        "predictions": lambda out: fit.write_predictions(TABLE, out),
        "report": lambda out: fit.report(TABLE, out),
    }
    if suffix == ".parquet":
        del writers["report"]
    getattr(TABLE, f"to_{suffix[1:]}")(f"table{suffix}")
    for kind, write in writers.items():
        (folder / f"{kind}{suffix}").touch()
        write(f"{kind}{suffix}")
        write(f"{kind}{suffix}")
    before = contents(folder)
    for kind, write in writers.items():
        for other in {*writers, "table"} - {kind}:
            with pytest.raises(InputError, match=f"holds no {kind}"):
                write(f"{other}{suffix}")
    with pytest.raises(InputError, match="holds no fit"):
        mcqr_dist.fit(TABLE, FORMULA, out=f"table{suffix}", progress=no_work)
    assert contents(folder) == before


def test_a_second_run_is_refused_while_the_first_holds_the_checkpoint(folder):
    refusals = []

    def intrude(_):
        if not refusals:
            refusals.append(run("fit", "v.csv", "--formula", "y2 ~ x", "--out", "boot.json"))
            with pytest.raises(InputError, match="Another run is writing"):
                mcqr_dist.bootstrap(TABLE, "y2 ~ x", replicates=4, out="boot.json")

    mcqr_dist.bootstrap(TABLE, FORMULA, replicates=4, out="boot.json", progress=intrude)
    assert refusals[0].returncode == 2
    assert "Another run is writing" in refusals[0].stderr
    assert mcqr_dist.load("boot.json").responses == ["y1"]
    assert sorted(path.name for path in folder.iterdir()) == ["boot.json", "v.csv"]


def test_replicates_of_two_runs_cannot_mix_even_without_the_lock(tmp_path):
    one, other = (
        Checkpoint(tmp_path / "c", {"data": data, "kind": "refit", "bootstrap seed": 0}, (1, 2)) for data in "ab"
    )
    assert one.read() == other.read() == {}
    one.append({0: np.zeros((1, 2))})
    with pytest.raises(InputError, match="differs in data"):
        other.append({1: np.ones((1, 2))})
    assert list(one.read()) == [0]
    shutil.rmtree(tmp_path / "c")
    other.append({1: np.ones((1, 2))})
    with pytest.raises(InputError, match="differs in data"):
        one.append({2: np.zeros((1, 2))})


def test_output_prints_in_a_narrow_code_page(tmp_path):
    fit = mcqr_dist.fit(TABLE.rename(columns={"x": "π"}), "y1 ~ π")
    fit.save(tmp_path / "fit.json")
    for arguments, expected in [
        (["summary", tmp_path / "fit.json"], r"\u03c0"),
        (["classify", "fit", "-h"], "--width"),
    ]:
        done = run(*arguments, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252")
        assert (done.returncode, done.stderr) == (0, "")
        assert expected in done.stdout
    assert fit.summary().replace("π", "x").isascii()


@pytest.mark.parametrize("name", ["a\r=1+1", "a\n=1+1", "\r=1+1", "\n=1+1", 'a",=1+1', "=1+1", "-1+a"])
def test_a_name_stays_one_text_cell_in_every_csv(name, tmp_path):
    x, y = TABLE[["x"]].set_axis([name], axis=1), TABLE[["y1"]].set_axis([name + "y"], axis=1)
    fit = mcqr_dist.fit((x, y))
    fit.write_predictions((x, y), tmp_path / "p.csv")
    for text, n_rows in ((fit.summary("csv"), 2), ((tmp_path / "p.csv").read_bytes().decode(), len(x))):
        rows = list(csv.reader(io.StringIO(text, newline="")))
        named = [cell for row in rows for cell in row if "1+" in cell]
        assert (len(rows), len({*map(len, rows)})) == (1 + n_rows, 1)
        assert named
        assert all(name in cell and cell[0] in "a'" for cell in named)


def test_the_classifier_and_convert_are_guarded_too(folder, fit):
    classifier = mcqr_dist.MinimaxRiskClassifier(max_features=6).fit(TABLE, formula="g ~ x")
    fit.save("fit.json")
    fit.write_predictions(TABLE, "p.csv")
    for _ in range(2):
        classifier.save("classifier.json")
        classifier.write_predictions(TABLE, "classes.csv")
    (folder / "parts").mkdir()
    TABLE.to_parquet("parts/0.parquet")
    before = contents(folder)
    for attempt, message in (
        (lambda: classifier.save("fit.json"), "holds no classifier"),
        (lambda: fit.save("classifier.json"), "holds no fit"),
        (lambda: classifier.write_predictions(TABLE, "v.csv"), "holds no predictions"),
        (lambda: classifier.write_predictions("parts", "parts/1.parquet"), "into the input"),
        (lambda: mcqr_dist.convert("parts", "parts/t.zarr", FORMULA), "into the input"),
    ):
        with pytest.raises(InputError, match=message):
            attempt()
    assert contents(folder) == before
