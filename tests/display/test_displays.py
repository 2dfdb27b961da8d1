"""A run as seen in a pipe, a terminal and a notebook."""

import os
import pty
import re
import subprocess
import sys

import pytest
from support import classes, environment, trainer

DATA = classes()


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
