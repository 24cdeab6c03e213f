"""The default beside a quantile forest and boosted trees, on tables with several covariates.

    python benchmarks/tables.py FILE...

Each CSV file has the response `y`, a column `test` that is 1 in the held-out rows, and covariates.
The loss is the mean pinball loss of seven centiles. Times are warm, on one core for the peers.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import format_seconds, print_header, print_row
from scipy import stats

import jaxcdf

LEVELS = np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97])


def predict_default(x, y, test_x):
    return jaxcdf.fit(x, y).quantile(test_x, LEVELS)


def encode_one_hot(x, test_x):
    encoded = pd.get_dummies(pd.concat([x, test_x])).to_numpy(float)
    return encoded[: len(x)], encoded[len(x) :]


def predict_by_forest(x, y, test_x, **options):
    from quantile_forest import RandomForestQuantileRegressor

    forest = RandomForestQuantileRegressor(
        max_features=0.5, max_samples_leaf=None, random_state=0, **options
    )
    return forest.fit(x, y).predict(test_x, LEVELS.tolist())


def predict_forest(x, y, test_x):
    x, test_x = encode_one_hot(x, test_x)
    return predict_by_forest(x, y, test_x, n_estimators=200, min_samples_leaf=3)


def fit_catboost(x, y, validation_mask, **options):
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(
        depth=6, verbose=False, thread_count=1, allow_writing_files=False, **options
    )
    validation = x[validation_mask], y[validation_mask]
    training = x[~validation_mask], y[~validation_mask]
    return model.fit(*training, eval_set=validation, early_stopping_rounds=50)


def predict_catboost(x, y, test_x):
    (x, test_x) = encode_one_hot(x, test_x)
    loss = f"MultiQuantile:alpha={','.join(map(str, LEVELS))}"
    model = fit_catboost(x, y, np.arange(len(y)) % 7 == 0, loss_function=loss, learning_rate=0.08)
    return np.sort(model.predict(test_x))


def predict_two_stage(x, y, test_x):
    """A five-fold CatBoost mean, and then a quantile forest of its held-out residuals."""
    (x, test_x), uses_log = encode_one_hot(x, test_x), y.min() > 0 and stats.skew(y) > 1
    y, held_out, mean = np.log(y) if uses_log else y, np.zeros(len(y)), np.zeros(len(test_x))
    for fold in range(5):
        mask = np.arange(len(y)) % 5 == fold
        model = fit_catboost(x, y, mask, learning_rate=0.1)
        held_out[mask] = model.predict(x[mask])
        mean += model.predict(test_x) / 5
    arrays = np.c_[x, held_out], y - held_out, np.c_[test_x, mean]
    quantiles = mean[:, None] + predict_by_forest(*arrays, n_estimators=100, min_samples_leaf=20)
    return np.exp(quantiles) if uses_log else quantiles


def read_table(path):
    table = pd.read_csv(path, keep_default_na=False)
    test_mask, y = table.pop("test").to_numpy() == 1, table.pop("y").to_numpy(float)
    return table[~test_mask], y[~test_mask], table[test_mask], y[test_mask]


def evaluate(predict, x, y, test_x, test_y):
    """Return the loss, the seconds, and the fractions within the 80% and 94% intervals."""
    start = time.perf_counter()
    errors = test_y[:, None] - predict(x, y, test_x)
    seconds = time.perf_counter() - start
    inside = (np.mean((errors[:, k] >= 0) & (errors[:, -1 - k] <= 0)) for k in (1, 0))
    return np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean(), seconds, *inside


def report(paths):
    peers, ratios = (predict_forest, predict_catboost, predict_two_stage), []
    names = "forest", "CatBoost", "two-stage", "over the best", "80% holds", "94% holds"
    print_header("table", "rows, columns", "jaxcdf", *names, "time", "two-stage's time")
    for path in paths:
        data = read_table(path)
        predict_default(*data[:3])
        loss, seconds, *inside = evaluate(predict_default, *data)
        results = np.array([evaluate(peer, *data) for peer in peers])
        ratios.append(loss / results[:, 0].min())
        losses = (f"{value:.4g}" for value in (loss, *results[:, 0]))
        size = f"{len(data[0]) + len(data[2]):,}, {data[0].shape[1]}"
        times = map(format_seconds, (seconds, results[-1, 1]))
        print_row(
            path.stem, size, *losses, f"{ratios[-1]:.3f}", *map("{:.1%}".format, inside), *times
        )
    print(f"\nGeometric mean of the loss over the best peer's: {stats.gmean(ratios):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    warnings.simplefilter("ignore", jaxcdf.JaxcdfWarning)
    report(parser.parse_args().paths)
