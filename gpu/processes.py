"""Runs one function in a process of its own, and says in a word how it went."""

import multiprocessing
import sys
import time
import traceback

import torch


def _answer(pipe, function, arguments):
    try:
        torch.manual_seed(0)
        pipe.send(function(*arguments) or "ok")
    except Exception as error:
        print(f"{arguments}:", "".join(traceback.format_exception(error, limit=-4))[-1500:], file=sys.stderr)
        pipe.send(f"FAILED ({type(error).__name__})")


def in_a_process(deadline, function, *arguments):
    if time.monotonic() > deadline:
        return "no time"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "canter.trainer", "gpu.checks", "gpu.speed"])
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(max(0, deadline - time.monotonic())) else "no time"
    except EOFError:
        return "FAILED (it crashed)"
    finally:
        process.kill()
        process.join()
