"""When no graph can be had: says whose fault that is, and goes on in pieces, goes a tier lower, or raises."""

import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from canter.core.errors import BuildFailed, CompileError, Disagreement, GraphBugWarning, call_user
from canter.core.progress import Progress
from canter.execution.plan import Plan
from canter.optim.stale import StaleOptimizer
from canter.private import dynamo

log = logging.getLogger("canter")
_PACKAGE = Path(__file__).parents[1]
_LIBRARY_FILE = re.compile(r"[/\\](site-packages[/\\](torch|canter)|src[/\\]canter)[/\\]")
_NAME_IS_GONE = (AttributeError, ImportError, KeyError, TypeError)


class Diagnosis(NamedTuple):
    cause: str  # in one line, for a person
    blame: Literal["model", "check", "torch", "canter"]


class Fallback:
    def __init__(self, plan: Plan, progress: Progress, show_status: Callable[[str], None]) -> None:
        self.plan, self.progress, self.show_status = plan, progress, show_status
        self.refused_by: Exception | None = None  # what kept the step from being one graph

    @property
    def is_strict(self) -> bool:
        """The user has named the tier."""
        return self.plan.mode != "auto"

    @contextmanager
    def guarding(self, rehearse: Callable[[], object] | None) -> Iterator[None]:
        """Around finding and checking a graph, which changes nothing. `rehearse` runs the batch's forward eagerly."""
        try:
            yield
        except StaleOptimizer:
            raise
        except Exception as error:
            self.show_status("")
            cause, blame = diagnose(error)
            if blame == "model":
                self._go_to_pieces(cause, error)
                return
            if rehearse is not None and (self.is_strict or blame == "canter") and not is_known_limit(error):
                raise_the_plain_error(rehearse)
            self.go_lower(error)

    def _go_to_pieces(self, cause: str, error: Exception) -> None:
        self.plan.refuse_one_graph(cause)
        if self.is_strict:
            self.refused_by = error
            self.plan.add_remark(f"What keeps it from being one graph: {cause}.")
        else:  # the rule weighs what pieces would gain
            self.plan.choose("eager", f"Eager, because the step cannot be compiled whole: {cause}.", settled=False)
            log.info("The step cannot be one graph: %s.", cause)

    def go_lower(self, error: Exception) -> None:
        cause, blame = diagnose(error)
        what = (
            f"graph was dropped at step {self.progress.step + 1:,}" if blame == "check" else "step cannot be compiled"
        )
        if blame == "canter":
            warn_of_bug(f"The {what}: {cause}", error)
        if self.is_strict:
            raise CompileError(f'The {what}: {cause}. Use compile="auto" to run it anyway.') from error
        self.plan.go_lower(f"the {what}: {cause}")
        log.info("%s", self.plan.reason)

    def do_without_pieces(self, detail: str) -> None:
        """Nor can most of the model run as graphs."""
        cause = f"the step cannot be compiled: {self.plan.refusal}{detail}"
        if self.is_strict:
            raise CompileError(f'T{cause[1:]}. Use compile="auto" to run it eagerly.') from self.refused_by
        self.plan.choose("eager", f"Eager, because {cause}.")


def is_known_limit(error: BaseException | None) -> bool:
    """Otherwise the batch may be one on which plain PyTorch fails too."""
    return any(isinstance(link, CompileError) for link in _chain(error))


def warn_of_bug(what: str, error: Exception) -> None:
    details = "".join(traceback.format_exception(error))
    warnings.warn(f"{what}. Please report this.\n{details}", GraphBugWarning, stacklevel=1)


def raise_the_plain_error(rehearse: Callable[[], object]) -> None:
    """If the batch fails in plain PyTorch too, that error is the one to see."""
    try:
        rehearse()
    except Exception as error:
        raise error from None


def diagnose(error: BaseException) -> Diagnosis:
    for link in _chain(error):
        if isinstance(link, Disagreement):
            return Diagnosis(str(link), "check")
        if isinstance(link, CompileError):
            return Diagnosis(str(link) + _users_line(link.frames), "model")
    was_traced = isinstance(error, BuildFailed)
    error = (error.__cause__ if was_traced else getattr(error, "inner_exception", None)) or error
    if dynamo.is_recompile_limit(error):
        return Diagnosis("the model or loss reads a Python value that keeps changing", "model")

    # The innermost of canter's frames says what canter was doing: in the code that Dynamo was reading, if it was.
    being_read = dynamo.frames_being_read(error)
    frames = being_read or traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(_PACKAGE)]
    if not ours or ours[-1].name == call_user.__name__ or ours[-1].name == dynamo.plain_call.__name__:
        return Diagnosis(_first_line(error) + _users_line(being_read), "model")
    place = Path(ours[-1].filename).relative_to(_PACKAGE)
    if place.parts[0] != "private":
        bug = f"{place}, line {ours[-1].lineno} ({type(error).__name__}: {_first_line(error)})"
        return Diagnosis(f"canter has a bug in {bug}", "canter")
    if isinstance(error, _NAME_IS_GONE):
        return Diagnosis(f"torch's private interface has changed ({_first_line(error)})", "torch")
    # If Dynamo fails on some line of a model, it may yet capture the rest.
    return Diagnosis(f"torch's compiler failed ({_first_line(error)})", "torch" if was_traced else "model")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__


def _first_line(error: BaseException) -> str:
    """With the function that the message names, if it does."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    if "data-dependent expression" in str(error):
        return "a size or a branch depends on the values in the batch"
    function = re.search(r"the function `(\w+)`", str(error))
    return lines[0][:200].rstrip(".") + (f": {function[1]}" if function else "")


def _users_line(frames: list[traceback.FrameSummary]) -> str:
    """The innermost line that is neither torch's nor canter's."""
    own = [frame for frame in frames if not _LIBRARY_FILE.search(frame.filename)]
    return f' (File "{own[-1].filename}", line {own[-1].lineno}, in {own[-1].name})' if own else ""
