"""What one request may take. docs/service.md states the same figures."""

from dataclasses import dataclass

from forerun.errors import ForerunError

MIB = 2**20
MAX_JSON_BYTES = MIB
MAX_JSON_DEPTH = 20
MAX_JSON_CONTAINERS = 10_000  # lists and objects
MAX_FIELD_BYTES = 2**16  # of all a form's fields
MAX_KEYS = 200
MAX_VALUE_BYTES = 2**15  # of one key besides the model and a trace, which 4,096 lengths stay within
MAX_BATCH_ROWS = 256
MAX_COMPARED = 2048  # devices times points of the sweep, or precisions times reuse factors
MAX_LAYERS = 1024
MAX_UPLOADS_AT_ONCE = 8
MAX_CONNECTIONS = 900  # under the usual limit on open files
MAX_HEADERS_S = 5
MAX_SILENCE_S = 30  # of a client, while it sends a body
KEPT_UPLOADS = 8  # times the limit on one
KEPT_ANSWER_S = 3600
KEPT_GRAPH_BYTES = 4096 * MIB


@dataclass(frozen=True)
class Limits:
    """The limits that `forerun serve` has flags for."""

    workers: int = 2
    queue: int = 64
    timeout_s: float = 120
    memory_gib: float = 4
    upload_mib: int = 256
    operators: int = 100_000
    cache_mib: int = 32


class RefusalError(ForerunError):
    """A refusal that has its own HTTP status. Any other `ForerunError` has 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def http_status(error: ForerunError) -> int:
    """Return the status that an error is sent with."""
    return error.status if isinstance(error, RefusalError) else 400
