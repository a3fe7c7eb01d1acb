"""Files that a release wrote must open in every later one. Never regenerate them: add a folder for a new version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mcqr_dist
from tests.support import apart


def holding(name):
    """The folder of each version that has such a file."""
    paths = sorted(Path(__file__).with_name("stored").glob(f"*/{name}"))
    return [pytest.param(path.parent, id=path.parent.name) for path in paths]


@pytest.fixture(params=holding("fit.json"))
def stored(request):
    return request.param


def test_a_bootstrapped_fit_opens_whole_and_predicts_as_it_did(stored, tmp_path):
    fit = mcqr_dist.load(stored / "fit.json")
    assert fit.to_dict() == json.loads((stored / "fit.json").read_text())
    fit.write_predictions(stored / "table.csv", tmp_path / "now.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "now.csv"), pd.read_csv(stored / "predictions.csv"))


def test_a_converted_store_holds_the_same_model_and_rows(stored):
    old, new = mcqr_dist.load(stored / "fit.json"), mcqr_dist.fit(stored / "store.zarr", reference_size=8)
    assert (new.digest, new.dropped, new.encoding) == (old.digest, old.dropped, old.encoding)
    assert apart(new, old.coef) < 0.1


@pytest.mark.parametrize("stored", holding("panel.json"))
def test_a_fit_and_a_store_with_absorbed_effects_open_whole(stored, tmp_path):
    old, new = mcqr_dist.load(stored / "panel.json"), mcqr_dist.fit(stored / "panel.zarr")
    assert old.to_dict() == json.loads((stored / "panel.json").read_text())
    old.write_predictions(stored / "table.csv", tmp_path / "now.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "now.csv"), pd.read_csv(stored / "panel.csv"))
    assert (new.digest, new.encoding) == (old.digest, old.encoding)
    assert apart(new, old.coef) < 0.1


def test_a_checkpoint_resumes(stored, tmp_path):
    (tmp_path / "boot.json.checkpoint").mkdir()
    shutil.copy(stored / "replicates.jsonl", tmp_path / "boot.json.checkpoint")
    events = []
    options = {"replicates": 10, "reference_size": 8, "out": tmp_path / "boot.json", "progress": events.append}
    resumed = mcqr_dist.bootstrap(stored / "store.zarr", **options)
    assert mcqr_dist.Progress("resuming the refit bootstrap", 8, 10) in events
    np.testing.assert_array_equal(resumed.draws[:8], mcqr_dist.load(stored / "fit.json").draws[:8])


@pytest.mark.parametrize("stored", holding("classifier.json"))
def test_a_classifier_opens_whole_and_predicts_as_it_did(stored, tmp_path):
    classifier = mcqr_dist.MinimaxRiskClassifier.load(stored / "classifier.json")
    assert json.loads(classifier.to_json()) == json.loads((stored / "classifier.json").read_text())
    classifier.write_predictions(stored / "table.csv", tmp_path / "now.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "now.csv"), pd.read_csv(stored / "classes.csv"))


def damaged_copies(saved, wrong_values):
    """Copies with one field, at any depth, replaced by each wrong value or removed. A list lends its last item."""
    keys = list(saved) if isinstance(saved, dict) else [len(saved) - 1] if isinstance(saved, list) and saved else []
    for key in keys:
        for value in [*wrong_values, *damaged_copies(saved[key], wrong_values)]:
            (copy := saved.copy())[key] = value
            yield copy
        (copy := saved.copy()).pop(key)
        yield copy


def use_fit(path, table):
    fit = mcqr_dist.load(path)
    fit.summary()
    fit.test(fit.covariates[-1])
    fit.with_intervals(0.8).summary("csv")
    fit.outliers(table)


def use_classifier(path, table):
    classifier = mcqr_dist.MinimaxRiskClassifier.load(path)
    classifier.summary()
    classifier.predict(table)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "use", "stored"),
    [
        (name, use, *folder.values)
        for name, use in (("fit.json", use_fit), ("classifier.json", use_classifier))
        for folder in holding(name)
    ],
)
def test_damage_anywhere_is_harmless_or_refused_in_a_line(name, use, stored, tmp_path):
    table, refusals = pd.read_csv(stored / "table.csv"), []
    for copy in damaged_copies(json.loads((stored / name).read_text()), [None, "a", -1, 0, 99, 0.5, True, [], [1], {}]):
        (tmp_path / name).write_text(json.dumps(copy))
        try:
            use(tmp_path / name, table)
        except mcqr_dist.InputError as error:
            refusals.append(str(error))
    assert len(refusals) > 400
    # Without its formula a classifier is one of arrays, and scikit-learn then lists the table's other columns.
    assert all("feature names" in refusal for refusal in refusals if "\n" in refusal)


def test_a_fit_with_null_numbers_loads_and_tests_the_rest(stored, tmp_path):
    saved = json.loads((stored / "fit.json").read_text())
    saved["std_error"][0][0] = saved["ci_lower"][0][0] = saved["loss"] = saved["certificate"]["duality_gap"] = None
    (tmp_path / "fit.json").write_text(json.dumps(saved))
    fit = mcqr_dist.load(tmp_path / "fit.json")
    assert np.isnan([fit.loss, fit.std_error[0, 0]]).all()
    assert json.loads(fit.to_json()) == saved
    assert "|  |  |" in fit.summary("markdown")
    assert fit.test("y2[scale(x)]") == mcqr_dist.load(stored / "fit.json").test("y2[scale(x)]")
    with pytest.raises(mcqr_dist.InputError, match="cannot be tested"):
        fit.test("scale(x)")


@pytest.mark.parametrize("line", [{"replicate": "0", "draw": None}, {"replicate": 0, "draw": [[1.0]]}, {"draw": 1}, []])
def test_a_damaged_checkpoint_line_is_refused(line, stored, tmp_path):
    (tmp_path / "boot.json.checkpoint").mkdir()
    header = (stored / "replicates.jsonl").read_text().splitlines()[0]
    (tmp_path / "boot.json.checkpoint/replicates.jsonl").write_text(f"{header}\n{json.dumps(line)}")
    with pytest.raises(mcqr_dist.InputError, match="damaged"):
        mcqr_dist.bootstrap(stored / "store.zarr", replicates=4, reference_size=8, out=tmp_path / "boot.json")
