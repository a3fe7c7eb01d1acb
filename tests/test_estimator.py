import numpy as np
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import mcqr_dist
from tests.support import make_table


def test_scikit_learns_checks_pass():
    check_estimator(mcqr_dist.MCQRRegressor())


def test_the_estimator_is_the_same_fit_with_names_and_weights():
    table = make_table(500)
    model = mcqr_dist.MCQRRegressor(reference="cube").fit(table[["x", "day"]], table[["y1", "y2"]], table["size"])
    expected = mcqr_dist.fit(table, "y1 + y2 ~ x + day", weights="size", reference="cube")
    np.testing.assert_allclose(model.coef_, expected.coef, atol=1e-8)
    assert model.result_.covariates == ["x", "day"]


def test_a_one_hot_pipeline_beats_least_squares_under_cross_validation():
    table = make_table(600)
    y = table[["y1", "y2"]].to_numpy() + 100 * (np.arange(600) % 10 == 0)[:, None]
    features = make_column_transformer((OneHotEncoder(), ["g"]), (StandardScaler(), ["x", "size"]))
    ours, linear = (
        cross_val_score(make_pipeline(features, model), table, y, scoring="neg_median_absolute_error").mean()
        for model in (mcqr_dist.MCQRRegressor(), LinearRegression())
    )
    assert linear < -5 < -1.2 < ours


def test_the_estimator_selects_from_a_sparse_matrix_wider_than_long():
    rng = np.random.default_rng(0)
    x = sparse.random(150, 400, 0.5, format="csc", rng=rng)
    y = 10 * x[:, [3]].toarray()[:, 0] + rng.standard_t(3, 150)
    model = mcqr_dist.MCQRRegressor(select=True).fit(x, y)
    assert abs(model.coef_[3] - 10) < 1
    assert np.count_nonzero(model.coef_) <= 2
    np.testing.assert_allclose(model.predict(x), model.result_.predict(x)[:, 0])
