"""Pipes, terminals, notebooks, `canter show` and `canter report`."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import time

import pytest
import torch
from support import classes, environment, mlp, python, sgd, trainer
from torch import nn
from typer.testing import CliRunner

import canter
from canter.cli import app
from canter.runs import layout

DATA = classes()
NASTY = "<script>document.title='broken'</script>$\\frac{$ [red]\x1b[2J"


def test_quick_steps_into_a_pipe(capsys):
    trainer(progress=True).fit(DATA, DATA, steps=10_000, batch_size=2)
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 20 and "\r" not in text and "\x1b" not in text
    assert "step 10,000" in text.splitlines()[-2] and text.splitlines()[0].endswith("*")


@pytest.mark.parametrize("columns", [80, 40])
def test_a_terminal_gets_a_bar_and_rows_that_fit(columns):
    code = """
import support, time, canter
slow, data = support.hook(on_step=lambda t, e: time.sleep(0.04)), support.classes()
fitted = support.trainer(progress=True, hooks=[slow], metrics={"accuracy": canter.metrics.Accuracy()})
fitted.fit(data, data, epochs=3, batch_size=4)
"""
    screen, line = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", code], stdout=line, env=environment(COLUMNS=str(columns), TERM="xterm"), check=True
    )
    os.set_blocking(screen, False)
    with os.fdopen(screen, "rb", buffering=0) as file:
        lines = re.split(
            r"[\r\n]+", re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "\r", re.sub(r"\x1b\[[0-9;]*m", "", file.readall().decode()))
        )
    os.close(line)
    assert max(map(len, lines)) <= columns
    assert any("left" in text for text in lines) and sum("val/loss" in text for text in lines) == 1
    assert any(text.endswith("*") for text in lines) and any("Trained 18 steps" in text for text in lines)


def test_a_notebook_has_one_display_and_survives_the_stop_button():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=environment())
    try:
        setup = "import support; data = support.classes(); fitted = support.trainer(progress=True, compile=False)"
        client.execute_interactive(setup, timeout=120)
        messages = []

        def watch(message):
            messages.append(message)
            if [m["msg_type"] for m in messages].count("update_display_data") == 5 and "display" in message["msg_type"]:
                manager.interrupt_kernel()

        reply = client.execute_interactive("fitted.fit(data, batch_size=2)", output_hook=watch, timeout=120)
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        kinds = [message["msg_type"] for message in messages]
        assert kinds.count("display_data") == 1 and "stream" not in kinds and "comm_open" not in kinds
        times = [message["header"]["date"].timestamp() for message in messages if "display" in message["msg_type"]]
        assert len(times) - 1 <= 4.1 * (times[-1] - times[0])

        for code, kind in (
            ("fitted.fit(data, steps=fitted.step + 5, batch_size=2)", "text/html"),
            ("fitted.history.plot()", "image/png"),
        ):
            messages.clear()
            client.execute_interactive(code, output_hook=messages.append, timeout=120)
            (result,) = (message for message in messages if message["msg_type"] == "execute_result")
            assert kind in result["content"]["data"]
    finally:
        manager.shutdown_kernel(now=True)


def test_the_history_as_a_frame():
    history = trainer().fit(DATA, DATA, epochs=2, batch_size=8)
    assert history.to_pandas()["val/loss"].tolist() == history["val/loss"]
    with pytest.raises(KeyError, match="train/loss"):
        history["loss"]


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
    first, noise = json.loads((tmp_path / layout.HISTORY).read_text()), torch.rand(50_000).tolist()
    lines = (
        layout.history_line(first | {"step": 20 * at, "train/loss": x, "val/loss": 1 - x})
        for at, x in enumerate(noise, 1)
    )
    (tmp_path / layout.HISTORY).write_bytes(b"".join(lines))
    page = tmp_path / "page.html"
    assert command("report", tmp_path, "--output", page).exit_code == 0
    assert page.stat().st_size < 1e6 and "waited on data" in page.read_text() and "1,000 classes" in page.read_text()


def test_the_demo_leaves_a_run(tmp_path):
    last = command("demo", "--run-dir", tmp_path).stdout.splitlines()[-1]
    assert float(re.search(r"([\d.]+)%", last)[1]) >= 97
    assert "finished" in command("show", tmp_path).stdout
    assert command("report", tmp_path, "--output", tmp_path / "page.html").exit_code == 0
