"""What would make a step fit."""

from forerun.api.query import Query
from forerun.api.remedies.inference import inference_remedies
from forerun.api.remedies.training import training_remedies
from forerun.models.core.captured_step import CapturedStep
from forerun.results.fit import Remedy
from forerun.workloads.core.settings import Settings


def suggest_remedies(query: Query, question: Settings, captured: CapturedStep) -> tuple[Remedy, ...]:
    """Changes apply to the `question`, as a user would add them: the step's settings hold what the model filled in."""
    if not query.device.platform.has_own_memory:
        return ()
    suggest = training_remedies if captured.settings.mode == "train" else inference_remedies
    return tuple(suggest(query, question, captured))
