"""When no graph can be had: says whose fault that is, and goes on eagerly or raises."""

import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from canter.core.errors import CompileError, Disagreement, GraphBugWarning, call_user
from canter.core.progress import Progress
from canter.execution.plan import Plan
from canter.optim.stale import StaleOptimizer
from canter.private import dynamo

log = logging.getLogger("canter")
_PACKAGE = Path(__file__).parents[1]
_LIBRARY_FILE = re.compile(r"[/\\](site-packages[/\\](torch|canter)|src[/\\]canter)[/\\]")
_NAME_IS_GONE = (AttributeError, ImportError, KeyError, TypeError)


class Fallback:
    def __init__(self, plan: Plan, progress: Progress, show_status: Callable[[str], None]) -> None:
        self.plan, self.progress, self.show_status = plan, progress, show_status

    @contextmanager
    def guarding(self, rehearse: Callable[[], None] | None) -> Iterator[None]:
        """Around finding and checking a graph, which changes nothing. `rehearse` runs the batch's forward eagerly."""
        try:
            yield
        except StaleOptimizer:
            raise
        except Exception as error:
            self.show_status("")
            cause, is_our_bug = diagnose(error)
            is_strict = self.plan.mode is True
            is_known_limit = any(isinstance(link, CompileError) for link in _chain(error))
            if rehearse is not None and (is_strict or is_our_bug) and not is_known_limit:
                _raise_the_plain_error(rehearse)
            dropped = isinstance(error, Disagreement)
            what = f"graph was dropped at step {self.progress.step + 1:,}" if dropped else "step cannot be compiled"
            if is_our_bug:
                details = "".join(traceback.format_exception(error))
                warnings.warn(f"The {what}: {cause}. Please report this.\n{details}", GraphBugWarning, stacklevel=1)
            if is_strict:
                raise CompileError(f'The {what}: {cause}. Use compile="auto" to run it eagerly.') from error
            self.plan.give_up(f"Eager, because the {what}: {cause}.", dropped)
            log.info("%s", self.plan.reason)


def _raise_the_plain_error(rehearse: Callable[[], None]) -> None:
    """If the batch fails in plain PyTorch too, that error is the one to see."""
    try:
        rehearse()
    except Exception as error:
        raise error from None


def diagnose(error: BaseException) -> tuple[str, bool]:
    """The cause in one line for a person, and whether it is a bug in canter."""
    for link in _chain(error):
        if isinstance(link, CompileError):
            return str(link), False
    error = getattr(error, "inner_exception", None) or error  # Dynamo wraps what its backend raised
    if dynamo.is_recompile_limit(error):
        return "the model or loss reads a Python value that keeps changing", False

    # The innermost of canter's frames says what canter was doing: in the code that Dynamo was reading, if it was.
    frames = dynamo.frames_being_read(error) or traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(_PACKAGE)]
    if not ours or ours[-1].name == call_user.__name__:
        return _first_line(error), False
    place = Path(ours[-1].filename).relative_to(_PACKAGE)
    if place.parts[0] != "private":
        return (
            f"canter has a bug in {place}, line {ours[-1].lineno} ({type(error).__name__}: {_first_line(error)})",
            True,
        )
    if isinstance(error, _NAME_IS_GONE):
        return f"torch's private interface has changed ({_first_line(error)})", False
    return f"torch's compiler failed ({_first_line(error)})", False


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__


def _first_line(error: BaseException) -> str:
    """With the function and the line of the user's code that the message names, if it does."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    text = lines[0][:200].rstrip(".")
    if function := re.search(r"the function `(\w+)`", str(error)):
        text += f": {function[1]}"
    if places := [line for line in lines if line.startswith('File "') and not _LIBRARY_FILE.search(line)]:
        text += f" ({places[-1]})"
    return text
