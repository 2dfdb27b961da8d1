"""The command line: `show`, `report` and `demo`."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest
import torch
from support import classes, mlp, python, sgd, trainer
from torch import nn
from typer.testing import CliRunner

import canter
from canter.cli import app
from canter.runs import files

DATA = classes()
NASTY = "<script>document.title='broken'</script>$\\frac{$ [red]\x1b[2J"


@pytest.fixture
def runs(tmp_path):
    folders = [tmp_path / "<b>&amp;", tmp_path / "other"]
    for folder, rate in zip(folders, (0.1, 0.01)):
        named = {NASTY: canter.metrics.ConfusionMatrix([NASTY, "b", "c"])}
        trainer(model := mlp(), optimizer=sgd(model, rate), metrics=named, run_dir=folder).fit(
            DATA, DATA, epochs=3, batch_size=8
        )
    return folders


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_help_names_the_commands():
    text = python("-m", "canter", "--help").stdout
    assert all(verb in text for verb in ("show", "report", "demo"))


def test_show(runs):
    text = command("show", runs[0]).stdout
    assert all(word in text for word in ("finished", "best   val/loss", "Eager", "saves (2)")) and "\x1b" not in text
    found = json.loads(command("show", runs[0], "--json").stdout)
    assert found["best"] == min(found["history"], key=lambda record: record["val/loss"]) and len(found["history"]) == 3
    assert command("show", *runs).stdout.split("Settings that differ")[1].split() == ["lr", "0.1", "0.01"]


def test_show_does_not_import_torch(runs):
    imports = python("-X", "importtime", "-m", "canter", "show", runs[1]).stderr
    assert "canter.cli" in imports and not re.search(r"\| +(torch|numpy)", imports)


@pytest.mark.parametrize("fault", ["missing", "empty", "run.json", "history.jsonl", "fields"])
@pytest.mark.parametrize("verb", ["show", "report"])
def test_a_bad_folder_gets_one_line(verb, fault, runs):
    if fault in ("missing", "empty"):
        shutil.rmtree(runs[1])
        if fault == "empty":
            runs[1].mkdir()
    elif fault == "fields":
        (runs[1] / "run.json").write_text('{"canter_format": 1, "best": 3}')
    else:
        (runs[1] / fault).write_text("[" * 100_000 + "\n")
    result = command(verb, runs[1])
    assert result.exit_code == 1 and len(result.stderr.splitlines()) == 1 and str(runs[1]) in result.stderr


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_in_a_browser(runs, tmp_path):
    page = tmp_path / "page.html"
    assert command("report", *runs, "--output", page).exit_code == 0
    assert not re.search(r"""(src|href)=["'](?!data:)""", page.read_text())
    # The probe reports what the browser made of the page. Without the page's policy, a name that ran would show.
    probe = """<script>onload = () => document.body.dataset.found = JSON.stringify([document.title,
        [...document.images].map(image => image.naturalWidth > 0), document.documentElement.scrollWidth <= innerWidth,
        document.body.innerText.includes("<script>document.title"), document.querySelectorAll("b").length])</script>"""
    page.write_text(re.sub("<meta http-equiv[^>]*>", probe, page.read_text()))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path}/profile",
        "--window-size=500,900",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    dom = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    found = json.loads(re.search('data-found="([^"]*)"', dom)[1].replace("&quot;", '"'))
    assert found == ["canter: 2 runs", [True] * 3, True, True, 0]


def test_the_report_stays_small_and_tells_of_waiting(tmp_path):
    def slow():
        time.sleep(0.3)
        yield torch.randn(2000, 4), torch.arange(2000) % 1000

    trainer(nn.Linear(4, 1000), metrics={"c": canter.metrics.ConfusionMatrix()}, run_dir=tmp_path).fit(
        slow, slow, epochs=1
    )
    first, noise = json.loads((tmp_path / files.HISTORY).read_text()), torch.rand(50_000).tolist()
    lines = (
        files.history_line(first | {"step": 20 * at, "train/loss": x, "val/loss": 1 - x})
        for at, x in enumerate(noise, 1)
    )
    (tmp_path / files.HISTORY).write_bytes(b"".join(lines))
    page = tmp_path / "page.html"
    assert command("report", tmp_path, "--output", page).exit_code == 0
    assert page.stat().st_size < 1e6 and "waited on data" in page.read_text() and "1,000 classes" in page.read_text()


def test_the_demo_leaves_a_run(tmp_path):
    last = command("demo", "--run-dir", tmp_path).stdout.splitlines()[-1]
    assert float(re.search(r"([\d.]+)%", last)[1]) >= 97
    assert "finished" in command("show", tmp_path).stdout
    assert command("report", tmp_path, "--output", tmp_path / "page.html").exit_code == 0
