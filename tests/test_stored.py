"""Files that a release wrote must open in every later one. Never regenerate them: add a folder for a new version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mcqr_dist
from tests.support import apart


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda folder: folder.name)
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


def test_a_checkpoint_resumes(stored, tmp_path):
    (tmp_path / "boot.json.checkpoint").mkdir()
    shutil.copy(stored / "replicates.jsonl", tmp_path / "boot.json.checkpoint")
    events = []
    options = {"replicates": 10, "reference_size": 8, "out": tmp_path / "boot.json", "progress": events.append}
    resumed = mcqr_dist.bootstrap(stored / "store.zarr", **options)
    assert mcqr_dist.Progress("resuming the refit bootstrap", 8, 10) in events
    np.testing.assert_array_equal(resumed.draws[:8], mcqr_dist.load(stored / "fit.json").draws[:8])


def test_a_classifier_opens_whole_and_predicts_as_it_did(stored, tmp_path):
    classifier = mcqr_dist.MinimaxRiskClassifier.load(stored / "classifier.json")
    assert json.loads(classifier.to_json()) == json.loads((stored / "classifier.json").read_text())
    classifier.write_predictions(stored / "table.csv", tmp_path / "now.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "now.csv"), pd.read_csv(stored / "classes.csv"))
