"""What a person sees while a run trains: in a terminal, in a pipe, or in a notebook."""

import sys

from canter.display.base import Display
from canter.display.notebook import Notebook
from canter.display.pipe import Pipe
from canter.display.terminal import Terminal


def choose() -> type[Display]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return Notebook
    return Terminal if sys.stdout is not None and sys.stdout.isatty() else Pipe
