import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

from canter.sklearn import Classifier, Regressor


def network(inputs, outputs, width=16):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def in_float64(inputs, outputs):
    return network(inputs, outputs).double()


@pytest.mark.parametrize("kind", [Classifier, Regressor])
@pytest.mark.parametrize("build", [in_float64, network])
def test_scikit_learns_own_checks(kind, build):
    """Weights equal repeated rows to seven digits only in float64."""
    results = check_estimator(kind(build, lr=0.05, epochs=8), on_fail=None, on_skip=None)
    failed = {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"}
    assert len(results) > 50
    assert not {name: error for name, error in failed.items() if build is in_float64 or "equivalence" not in name}


def test_a_search_over_a_pipeline_with_a_frame_and_text_labels():
    iris = load_iris(as_frame=True)
    x, y = iris.data, pd.Series(iris.target_names[iris.target], dtype="category")
    pipeline = make_pipeline(StandardScaler(), Classifier(lambda *sizes, width: network(*sizes, width), lr=0.03))
    search = GridSearchCV(pipeline, {"classifier__build__width": [1, 32]}, cv=3).fit(x, y)
    fitted = pickle.loads(pickle.dumps(search.best_estimator_))
    assert fitted[-1].module_[0].out_features == 32 == clone(fitted)[-1].get_params()["build__width"]
    assert search.best_score_ > 0.9 and fitted.predict(x[:1]).tolist() == ["setosa"]
    np.testing.assert_array_equal(fitted.predict_proba(x), search.predict_proba(x))


def test_early_stopping_keeps_the_best_weights():
    x, y = load_diabetes(return_X_y=True)
    options = {"lr": 0.05, "early_stopping": True, "patience": 3, "build__width": 64}
    stopped = Regressor(network, epochs=500, **options).fit(x * 20, y / 100, sample_weight=np.arange(len(y)) % 3)
    assert stopped.n_iter_ == stopped.history_.best["epoch"] + 3 < 500
    at_best = clone(stopped).set_params(epochs=stopped.n_iter_ - 3).fit(x * 20, y / 100, np.arange(len(y)) % 3)
    np.testing.assert_array_equal(stopped.predict(x), at_best.predict(x))


def test_a_keyword_that_is_not_builds():
    with pytest.raises(TypeError, match="build__width="):
        Classifier(network, width=3).fit(*load_iris(return_X_y=True))


def test_builds_that_cannot_work():
    (x, y), once = load_iris(return_X_y=True), network(4, 3)
    shared = Classifier(lambda inputs, outputs: nn.Sequential(once), epochs=1).fit(x, y)
    with pytest.raises(ValueError, match="already fitted"):
        clone(shared).fit(x, y)
    with pytest.raises(TypeError, match="not a module itself"):
        Classifier(once).fit(x, y)
    with pytest.raises(ValueError, match="each of the 3 classes"):
        Classifier(lambda inputs, outputs: network(inputs, 5), epochs=1).fit(x, y).predict_proba(x)


def test_an_optimizer_without_weight_decay():
    x, y = load_iris(return_X_y=True)
    assert Classifier(network, lr=0.01, batch_size=150, optimizer=torch.optim.Rprop).fit(x, y).score(x, y) > 0.9


def test_an_optimizer_keeps_its_own_settings_or_is_refused():
    x, y = load_iris(return_X_y=True)
    plain, heavy = (partial(torch.optim.SGD, momentum=momentum) for momentum in (0, 0.9))
    found = [Classifier(network, epochs=2, optimizer=each).fit(x, y).predict_proba(x) for each in (plain, heavy)]
    assert not np.allclose(*found)
    with pytest.raises(ValueError, match="Give weight_decay= to Classifier"):
        Classifier(network, optimizer=partial(torch.optim.SGD, weight_decay=0.5)).fit(x, y)


def test_a_regressor_with_more_outputs_than_columns_gives_no_prediction():
    x, y = load_diabetes(return_X_y=True)
    fitted = Regressor(lambda inputs, _: network(inputs, 2), epochs=1, loss=lambda o, t: (o[:, :1] - t).abs().mean())
    with pytest.raises(ValueError, match=r"gives \[2\] for a row"):
        fitted.fit(x, y).predict(x)
