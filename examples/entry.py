"""Fills in an export of the cpu-kernels task, with no help from Forerun. See docs/leaderboard.md."""

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor

train, test = pd.read_csv("task/train.csv"), pd.read_csv("task/test.csv")
rows = pd.concat([train, test])[["family", "precision", "channels_last", "flops", "traffic_bytes", "kernels"]]
features = pd.get_dummies(rows.assign(intensity=rows.flops / rows.traffic_bytes))
model = ExtraTreesRegressor(min_samples_leaf=2, random_state=0).fit(features[: len(train)], np.log(train.latency_ms))
test["latency_ms"] = np.exp(model.predict(features[len(train) :]))
test[["sample_id", "latency_ms"]].to_csv("mine.csv", index=False)
