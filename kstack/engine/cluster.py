"""The workers of a Dask cluster. They need kstack installed, and no shared disk."""

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future
from contextlib import ExitStack, contextmanager
from typing import Any

from joblib import parallel_config

from kstack.engine.unit import Failure, Outcome, Unit, perform
from kstack.engine.venue import Elsewhere, Order, carry_out
from kstack.messages import KstackError
from kstack.models.locks import SharedLock
from kstack.version import __version__

#: How long a cluster may be without any worker.
_PATIENCE_SECONDS = 60
#: A Dask worker runs its tasks in threads, and some units cannot share a process.
_process = SharedLock()


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Run on the cluster whose scheduler is at ``address``."""
    with ExitStack() as opened:
        try:
            from distributed import Client

            client = opened.enter_context(Client(address, timeout=10))  # type: ignore[no-untyped-call]
        except ImportError as error:
            raise KstackError("--dask needs Dask. Install kstack with its dask extra.") from error
        except (OSError, ValueError) as error:
            raise KstackError(
                f"No Dask scheduler answers at {address} ({error}). Start one with "
                "`dask scheduler`, and pass the address that it prints."
            ) from error
        with parallel_config(backend="dask", client=client):
            yield


class Cluster(Elsewhere):
    def __init__(self, client: Any) -> None:
        super().__init__()
        self._client = client
        self._executor = client.get_executor(pure=False)
        self._checked = self._paused_manager = False

    def size(self) -> int:
        """How many units it can run at once, as of now."""
        try:
            self._client.wait_for_workers(1, timeout=_PATIENCE_SECONDS)
            if not self._checked:
                self._check_workers()
            return int(sum(self._client.nthreads().values())) or 1
        except OSError as error:
            raise KstackError(
                f"The Dask cluster has no worker, or does not answer ({error}). Start it, and run "
                "again. Finished folds are kept."
            ) from error

    def _check_workers(self) -> None:
        def version() -> str:
            return str(__import__("kstack").__version__)

        found = self._client.run(version, on_error="return")
        if wrong := [worker for worker, own in found.items() if own != __version__]:
            raise KstackError(
                f"The Dask worker {wrong[0]} lacks kstack {__version__} ({found[wrong[0]]}). "
                "Install the same packages on every worker as here."
            )
        self._checked = True

    def send(self, table: Any) -> Any:
        if self._client.amm.running():
            # Dask's memory manager would drop a worker's copy between two of its units.
            self._client.amm.stop()
            self._paused_manager = True
        # To every worker, so that losing one loses no table.
        return self._client.scatter([table], broadcast=True, hash=False)[0]

    def start(self, order: Order) -> Future[Any]:
        self.sent = {key: sent for key, sent in self.sent.items() if sent[1].status == "finished"}
        future: Future[Any] = self._executor.submit(_work, *self.pack(order))
        return future

    def outcome(self, future: Future[Any], unit: Unit) -> Outcome | None:
        from distributed import KilledWorker

        try:
            return super().outcome(future, unit)
        except KilledWorker:
            return Failure("It killed each worker that tried it: a crash, or a lack of memory.")
        except CancelledError as error:  # Every copy of a table was lost.
            raise BrokenExecutor from error

    def stop(self, future: Future[Any]) -> None:
        future.cancel()

    def close(self, *, interrupted: bool) -> None:
        self._executor.shutdown(wait=False)
        self.sent.clear()
        if self._paused_manager and self._client.status == "running":
            self._client.amm.start()


def _work(packed: bytes, tables: Sequence[Any]) -> Outcome | None:
    return carry_out(packed, tables, _perform_in_turn)


def _perform_in_turn(unit: Unit, threads: int, config: dict[str, Any]) -> Outcome | None:
    with _process.hold("shared" if unit.shares_a_process else object()):
        return perform(unit, threads, config)
