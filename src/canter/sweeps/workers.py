"""Hands a sweep's runs to joblib, and gives back each outcome as it comes."""

import os
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from typing import Any

import joblib
from joblib.externals.loky import get_reusable_executor
from joblib.externals.loky.process_executor import TerminatedWorkerError

from canter.core.signals import StopRequest
from canter.sweeps import lifeline, parcel
from canter.sweeps.task import Outcome, Recipe, Task, failed, run

Result = tuple[Task, Outcome | None]


def results(recipe: Recipe, tasks: list[Task], workers: int | None) -> Generator[Result, None, None]:
    """`workers` is None for as many as suit each run."""
    backend = joblib.parallel.get_active_backend()[0]
    if not isinstance(backend, joblib.parallel.LokyBackend):  # a cluster, most likely
        how = "generator_unordered" if backend.supports_return_generator else "list"
        yield from joblib.Parallel(workers or -1, return_as=how, batch_size=1)(_calls(recipe, tasks))
        return
    in_turn = [task for task in tasks if task.is_large and not workers]
    side_by_side = [task for task in tasks if workers or not task.is_large]
    processes = min(workers or joblib.cpu_count(), len(side_by_side))
    if processes > 1:
        yield from _in_processes(recipe, side_by_side, processes)
    yield from (run(recipe, task) for task in (in_turn if processes > 1 else tasks))


def _calls(recipe: Recipe, tasks: Any) -> Iterator[Any]:
    return (joblib.delayed(run)(recipe, task) for task in tasks)


def _in_processes(recipe: Recipe, tasks: list[Task], processes: int) -> Iterator[Result]:
    """A worker that dies takes the others with it. The runs that were in hand are then tried one by one."""
    stop, waiting = StopRequest(), {task.name: task for task in tasks}
    suspects: list[Task] = []
    with stop.listening():
        while waiting and not stop.signal:
            turn, handed_out = [suspects.pop()] if suspects else list(waiting.values()), list[Task]()
            try:
                for task, outcome in _until_one_dies(recipe, turn, processes, stop, handed_out):
                    if outcome is None and not stop.signal:
                        raise SystemExit("A worker of the sweep was told to stop.")
                    del waiting[task.name]
                    yield task, outcome
            except TerminatedWorkerError:
                if len(turn) == 1 and not stop.signal:
                    cause = "Its process died, as when it crashes or runs out of memory."
                    yield waiting.pop(turn[0].name), failed(recipe, turn[0], f"TerminatedWorkerError: {cause}")
                suspects += [task for task in handed_out if task.name in waiting]
    if stop.signal:
        stop.leave(stop.signal)


def _until_one_dies(
    recipe: Recipe, tasks: list[Task], processes: int, stop: StopRequest, handed_out: list[Task]
) -> Iterator[Result]:
    def hand_out() -> Iterator[Task]:
        for task in tasks:
            if not stop.signal:
                handed_out.append(task)
                yield task

    with _stop_line(stop) as stop_line:
        # Shared arrays are copied on writing, so no run can change another's data.
        sharing = {"max_nbytes": parcel.LARGE, "mmap_mode": "c"}
        starting = {"initializer": lifeline.start_worker, "initargs": (os.getpid(), stop_line)}
        order = {"return_as": "generator_unordered", "batch_size": 1, "pre_dispatch": "n_jobs"}
        yield from joblib.Parallel(processes, **order, **sharing, **starting)(_calls(recipe, hand_out()))
    # After an error joblib ends its workers so too. Otherwise it would keep them for five minutes.
    get_reusable_executor(reuse=True).terminate(kill_workers=True)


@contextmanager
def _stop_line(stop: StopRequest) -> Iterator[Any]:
    """The workers' end of a pipe, which is written to once a signal has come."""
    (theirs, ours), done = Pipe(duplex=False), threading.Event()

    def pass_on() -> None:
        while not done.wait(0.05):
            if stop.signal:
                return ours.send_bytes(b"stop")

    thread = threading.Thread(target=pass_on, daemon=True)
    thread.start()
    with theirs, ours:
        try:
            yield theirs
        finally:
            done.set()
            thread.join()
