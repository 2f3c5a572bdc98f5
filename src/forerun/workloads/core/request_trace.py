"""The requests that a server really got, or is to be tried with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RequestTrace:
    """Requests in the order of their arrival, with the first at 0 s. The three are equally long."""

    arrival_s: tuple[float, ...]
    seq: tuple[int, ...]
    new_tokens: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.arrival_s)
