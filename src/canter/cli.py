"""The `canter` command. Only `demo` imports torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from canter.core.errors import RunError
from canter.history.wording import printable
from canter.runs import collection, reader

app = typer.Typer(
    help="Look at canter's runs.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
Runs = Annotated[
    list[Path],
    typer.Argument(help="One or more run folders, or a folder of runs, such as a sweep's.", metavar="RUN..."),
]


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except (RunError, OSError) as error:
        typer.echo(f"canter: {printable(' '.join(str(error).split()))}", err=True)
        raise typer.Exit(1) from None


def _read(paths: list[Path]) -> tuple[list[reader.RunView], collection.Collection | None]:
    """The runs, and the folder that they are in, if that is what was given."""
    if len(paths) == 1 and collection.run_folders(paths[0]):
        found = collection.read(paths[0])
        return [found.views[run.name] for run in found.runs if run.name in found.views], found
    return [reader.read(run) for path in paths for run in collection.run_folders(path) or [path]], None


@app.command()
def show(
    runs: Runs, as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False
) -> None:
    """Show a run's state, figures, plan and saves, or compare several runs."""
    from canter.report import text

    with _in_one_line():
        views, folder = _read(runs)
    if as_json:
        typer.echo(
            json.dumps(views[0].as_json() if len(views) == 1 and not folder else [view.as_json() for view in views])
        )
    elif folder:
        typer.echo(text.many(folder))
    else:
        typer.echo(text.one(views[0]) if len(views) == 1 else text.several(views))


@app.command()
def report(
    runs: Runs, output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("report.html")
) -> None:
    """Write one self-contained HTML page about one or more runs."""
    with _in_one_line():
        views, folder = _read(runs)
        if output.suffix.lower() not in (".html", ".htm") and output.is_file():
            raise RunError(f"{output} exists and is not an HTML file, so it is not replaced.")
        from canter.report import many, page

        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(many.render(folder) if folder else page.render(views), "utf-8", "backslashreplace")
    typer.echo(f"Wrote {printable(str(output))}")


@app.command()
def demo(run_dir: Annotated[Path | None, typer.Option(help="Save the run here, or resume it.")] = None) -> None:
    """Train a small conv net on handwritten digits."""
    from canter.demo import run

    with _in_one_line():
        run(run_dir)
