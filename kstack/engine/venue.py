"""Where units run. The simplest places are here: the caller's thread, and other threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from threading import Thread
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kstack.engine import parcel
from kstack.engine.unit import Outcome, Unit, perform
from kstack.problem.job import Fit

#: An array of fewer bytes than this travels with each unit.
_SMALL = 2**16


@dataclass(frozen=True)
class Order:
    """A unit, with the resources that it was given."""

    unit: Unit
    threads: int
    config: dict[str, Any]
    #: For a unit on a GPU, those that its process may see.
    device: str | None = None


class Venue(ABC):
    """A kind of place for units to run in."""

    @abstractmethod
    def start(self, order: Order) -> Future[Any]:
        """Begin a unit."""

    def began(self, future: Future[Any], asked: float) -> float:
        """When a unit that was started at ``asked`` got to work, on the monotonic clock."""
        return asked

    def outcome(self, future: Future[Any], unit: Unit) -> Outcome | None:
        """What a finished unit gave. Raises `BrokenExecutor` if its worker was lost."""
        outcome: Outcome | None = future.result()
        return outcome

    def stop(self, future: Future[Any]) -> None:
        """End a unit whose outcome is not wanted."""
        return

    def close(self, *, interrupted: bool) -> None:
        """Give back what was held for this run."""
        return


class Here(Venue):
    """The caller's own thread."""

    def start(self, order: Order) -> Future[Any]:
        future = Future[Any]()
        future.set_result(perform(order.unit, order.threads, order.config))
        return future


class Threads(Venue):
    """Threads that do not keep Python from ending after Ctrl-C."""

    def __init__(self) -> None:
        self._unwanted: list[Future[Any]] = []

    def start(self, order: Order) -> Future[Any]:
        def work() -> None:
            try:
                future.set_result(perform(order.unit, order.threads, order.config, in_thread=True))
            except BaseException as error:  # noqa: BLE001
                future.set_exception(error)  # Such as SystemExit. The caller raises it.

        future = Future[Any]()
        try:
            Thread(target=work, daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no more threads once its main thread has ended.
            work()
        return future

    def stop(self, future: Future[Any]) -> None:
        self._unwanted.append(future)  # A thread can only be left to finish.

    def close(self, *, interrupted: bool) -> None:
        # Libraries save and restore the warning filters as they go, and would restore the pool's.
        wait(self._unwanted, 0 if interrupted else None)


class Elsewhere(Venue):
    """Other processes. Each table is sent once, however many units read it."""

    def __init__(self) -> None:
        #: By the table's id, with the table so that the id is not reused.
        self.sent: dict[int, tuple[Any, Any]] = {}

    @abstractmethod
    def send(self, table: Any) -> Any:
        """Put a table within the workers' reach, and return a handle on it."""

    def pack(self, order: Order) -> tuple[bytes, list[Any]]:
        """An order without its tables, and their handles."""
        handles: list[Any] = []

        def number_of(value: Any) -> int | None:
            large = isinstance(value, np.ndarray) and value.nbytes > _SMALL
            if not (large or isinstance(value, pd.DataFrame) or sparse.issparse(value)):
                return None
            if id(value) not in self.sent:
                self.sent[id(value)] = value, self.send(value)
            handles.append(self.sent[id(value)][1])
            return len(handles) - 1

        return parcel.dumps(order, number_of), handles

    def outcome(self, future: Future[Any], unit: Unit) -> Outcome | None:
        outcome = super().outcome(future, unit)
        if isinstance(outcome, Fit) and unit.keep:
            return replace(outcome, model=unit.parcel.unwrap(outcome.model))
        return outcome


def carry_out(
    packed: bytes, tables: Sequence[Any], run: Callable[..., Outcome | None] = perform
) -> Outcome | None:
    """A worker's side of `Elsewhere`."""
    order: Order = parcel.loads(packed, tables)
    outcome = run(order.unit, order.threads, order.config)
    if not (isinstance(outcome, Fit) and order.unit.keep):
        return outcome
    try:
        return replace(outcome, model=order.unit.parcel.wrap(outcome.model))
    except parcel.UNPICKLABLE:
        return None
