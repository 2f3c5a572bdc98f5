"""A predictor as an MLflow model. Stored predictors name this module, so it keeps its name."""

import re
from typing import Any

from forerun.api import predict
from forerun.errors import ForerunError
from forerun.models.storage import load_predictor


class _Model:
    def __init__(self, folder: str) -> None:
        load_predictor(folder)  # a damaged one is refused now
        self._folder = folder

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """From a data frame of questions to one of costs, each with `_low`, `_high` and `_basis`, or an `error`."""
        import pandas

        questions = pandas.DataFrame(model_input)
        given = questions.astype(object).where(questions.notna(), None).to_dict("records")
        return pandas.DataFrame(list(map(self._answer, given)), index=questions.index)

    def _answer(self, question: dict[str, Any]) -> dict[str, Any]:
        try:
            if missing := [column for column in ("model", "device") if not question.get(column)]:
                raise ForerunError(f"The {missing[0]} is missing. Give it in a column of that name.")
            # MLflow may serve this to others.
            if re.search(r"\.py(:.*)?$", str(question["model"]).strip()):
                raise ForerunError("A Python file is not run from here. Save its graph, or use forerun.predict.")
            answer = predict(question.pop("model"), device=question.pop("device"), predictor=self._folder, **question)
        except (ForerunError, TypeError) as error:
            return {"error": str(error)}
        ends = {"": "value", "_low": "low", "_high": "high", "_basis": "basis"}
        costs = {
            name + suffix: getattr(cost, end) for name, cost in answer.costs.items() for suffix, end in ends.items()
        }
        return costs | {"error": None}


def _load_pyfunc(folder: str) -> _Model:
    return _Model(folder)
