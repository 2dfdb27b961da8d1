"""Damage, full disks, rivals and signals."""

import collections
import json
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ROOT,
    Scale,
    assert_same,
    classes,
    contents,
    environment,
    hook,
    mean_of_model,
    mlp,
    python,
    sgd,
    trainer,
)
from torch import nn

import canter
from canter.runs import codec, reader

DATA = classes(20)


def run(folder, epochs=2, **options):
    fitted = trainer(run_dir=folder, **options)
    fitted.fit(DATA, DATA, epochs=epochs, batch_size=4)
    return fitted


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run(canter.Run(folder := tmp_path_factory.mktemp("saved"), every=5), device="cpu")
    return folder


@given(
    name=st.sampled_from(["state.json", "tensors.safetensors", "manifest.json"]),
    where=st.floats(0.1, 0.99),
    how=st.sampled_from(["flip", "cut", "remove", "grow"]),
)
@settings(max_examples=40)
def test_a_damaged_save_gives_way_to_the_one_before(saved, tmp_path_factory, name, where, how):
    folder = shutil.copytree(saved, tmp_path_factory.mktemp("copy") / "run")
    path = max((folder / "saves").iterdir()) / name
    data = bytearray(path.read_bytes())
    at = max(25, int(where * len(data)))
    data[at] ^= 4 * (how == "flip")
    path.write_bytes({"cut": data[:at], "grow": data + b"x"}.get(how, data))
    if how == "remove":
        path.unlink()
    with pytest.warns(UserWarning, match="Going back to the save at step 5"):
        assert_same(run(folder, 3), run(None, 3))
    with warnings.catch_warnings(action="error"):
        run(folder, 3)


def spoil_all(folder):
    for path in folder.glob("saves/*/tensors.safetensors"):
        path.write_bytes(path.read_bytes()[:-1])


def inflate(folder):
    for path in folder.glob("saves/*/state.json"):
        os.truncate(path, 1 << 25)


def renumber(pattern):
    def edit(folder):
        path = max(folder.glob(pattern))
        path.write_text(json.dumps(json.loads(path.read_text()) | {"canter_format": 99}))

    return edit


def replace_with_foreign(folder):
    shutil.rmtree(folder / "saves")
    (folder / "run.json").write_text('{"mine": 1}')


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (spoil_all, "No whole save"),
        (inflate, "No whole save"),
        (lambda folder: shutil.rmtree(folder / "saves"), "saves are gone"),
        (renumber("run.json"), "format 99"),
        (renumber("saves/*/manifest.json"), "format 99"),
        (replace_with_foreign, "no canter run"),
    ],
)
def test_an_unusable_folder_is_an_error_and_stays_as_it_is(spoil, words, saved, tmp_path):
    spoil(folder := shutil.copytree(saved, tmp_path / "run"))
    before = contents(folder)
    with pytest.raises(canter.RunError, match=words):
        run(folder, 3)
    assert contents(folder) == before


def test_foreign_files_are_neither_loaded_nor_replaced(tmp_path):
    torch.save(mlp().state_dict(), path := tmp_path / "model.pt")
    for call in (trainer().load, trainer().load_weights, trainer().save):
        with pytest.raises(canter.RunError, match=r"model\.pt"):
            call(path)
    assert torch.load(path).keys() == mlp().state_dict().keys()


def test_a_full_disk_leaves_the_old_save(tmp_path):
    run(tmp_path)
    before = contents(tmp_path / "saves")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    fill = hook(on_epoch=lambda t, e: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1])))
    try:
        with pytest.raises(OSError, match=str(tmp_path)):
            run(tmp_path, 3, hooks=[fill])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits), signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path / "saves") == before and not list(tmp_path.rglob("*.tmp"))
    assert_same(run(tmp_path, 3), run(None, 3))


@pytest.mark.parametrize("rows", [[1.0, 1, math.nan], [1.0, 3e38, 3e38]], ids=["loss", "overflowing weight"])
def test_no_save_holds_a_non_finite_value(rows, tmp_path, compile):
    model = Scale(0.0)
    fitted = trainer(
        model, mean_of_model(), sgd(model, 2), run_dir=canter.Run(tmp_path, every=1, keep=None), compile=compile
    )
    with pytest.raises(canter.NonFiniteError, match=r"step [23]"):
        fitted.fit(torch.tensor(rows), epochs=1, batch_size=1, shuffle=False)
    assert all(canter.read_weights(save)["w"].isfinite() for save in (tmp_path / "saves").iterdir())
    assert reader.read(tmp_path).state == "failed"


def test_state_that_cannot_be_saved_is_found_before_the_first_step(tmp_path):
    class Odd(canter.Hook):
        def state_dict(self):
            return {"thing": object()}

        def load_state_dict(self, state): ...

    fitted = trainer(run_dir=tmp_path, hooks=[Odd()])
    with pytest.raises(TypeError, match="Odd#0/thing"):
        fitted.fit(DATA, epochs=1, batch_size=4)
    assert fitted.step == 0


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
LEAVES |= st.sampled_from(
    [np.float32(0.1), np.int64(3), np.float64(2), np.True_, torch.float16, torch.Size([2]), {1, 2}]
)
LEAVES |= st.sampled_from([collections.Counter([4]), collections.deque([1], 3), collections.defaultdict(list, a=[1])])
TREES = st.recursive(
    LEAVES,
    lambda s: (
        st.lists(s, max_size=3) | st.tuples(s, s) | st.dictionaries(st.text("a$/") | st.integers(), s, max_size=3)
    ),
    max_leaves=8,
)


@given(TREES)
@settings(max_examples=100)
def test_a_tree_comes_back_as_it_was(tree):
    encoder = codec.Encoder()
    text = json.dumps(encoder.encode(tree, "root"), allow_nan=False)
    assert repr(codec.decode(json.loads(text), encoder.tensors)) == repr(tree)


def test_views_and_layouts_survive(tmp_path):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten()).to(memory_format=torch.channels_last)
        whole = torch.arange(6.0)
        model.register_buffer("whole", whole), model.register_buffer("part", whole[1::2])
        return trainer(model, optimizer=torch.optim.Adam(model.parameters()))

    data, first, second = (torch.randn(20, 2, 2, 2), DATA[1]), make(), make()
    first.fit(data, epochs=1, batch_size=4), first.save(tmp_path / "save"), second.load(tmp_path / "save")
    for each in (first, second):
        each.fit(data, epochs=2, batch_size=4)
    assert_same(first, second)


SCRIPT = """
import os, signal, sys, time, torch, canter, support
from canter.private import inductor
inductor.compile_graph = lambda graph, *rest: graph
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
folder, place, number, compile = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4] == "True"

def strike(*_):
    if fitted.step == (5 if place == "validation" else 7):
        for _ in range(2 if place == "twice" else 1):
            os.killpg(0, number)
            time.sleep(0.01)

def wait(*_):
    print("waiting", flush=True)
    time.sleep(60)

model = support.mlp(torch.nn.Dropout())
if place == "backward":
    model[0].weight.register_hook(strike)
calls = {"validation": {"on_eval_batch": strike}, "wait": {"on_epoch": wait}, "backward": {}, "never": {}}
hook = support.hook(**calls.get(place, {"on_grads": strike}))
fitted = support.trainer(model, run_dir=folder, compile=compile, hooks=[hook])
data = support.classes(20)
rows = canter.Batches(list(zip(*data)), 4, workers=2)
fitted.fit(rows, data, epochs=3)
"""


def start(folder, place, number=0, compile=False):
    command = [sys.executable, "-c", SCRIPT, str(folder), place, str(int(number)), str(compile)]
    return subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def finish(folder, compile):
    fitted = trainer(mlp(nn.Dropout()), run_dir=folder, compile=compile)
    fitted.fit(canter.Batches(list(zip(*DATA)), 4), DATA, epochs=3)
    return fitted


@pytest.mark.parametrize(
    ("place", "number", "compile", "step"),
    [
        ("backward", signal.SIGINT, False, 8),
        ("backward", signal.SIGTERM, False, 8),
        ("validation", signal.SIGINT, True, 5),
        ("step", signal.SIGTERM, True, 8),
        ("step", signal.SIGUSR1, False, 8),
    ],
)
def test_a_signal_saves_at_the_next_step_and_leaves(place, number, compile, step, tmp_path):
    process = start(tmp_path, place, number, compile)
    errors = process.communicate(timeout=120)[1]
    assert errors.endswith("KeyboardInterrupt\n") if number == signal.SIGINT else process.returncode == 128 + number
    view = reader.read(tmp_path)
    assert (view.state, view.saves[-1].step) == ("interrupted", step)
    assert_same(finish(tmp_path, compile), finish(None, compile))


TO_ALL = """
import multiprocessing, os, signal, sys, time, torch, support
class Subclass(torch.utils.data.DataLoader): pass

def strike(trainer, event):
    if event.step == 7:
        for pid in [*(child.pid for child in multiprocessing.active_children()), os.getpid()]:
            os.kill(pid, signal.SIGTERM)
            time.sleep(0.2)

kind = Subclass if sys.argv[2] == "subclass" else torch.utils.data.DataLoader
fitted = support.trainer(run_dir=sys.argv[1], hooks=[support.hook(on_grads=strike)])
fitted.fit(kind(list(zip(*support.classes(400))), 4, num_workers=2), epochs=1)
"""


@pytest.mark.parametrize("kind", ["stock", "subclass"])
def test_sigterm_to_the_workers_too_still_saves(kind, tmp_path):
    assert python("-c", TO_ALL, tmp_path, kind, check=False).returncode == 143
    assert reader.read(tmp_path).saves[-1].step == 7


@pytest.mark.parametrize("name", ["history.jsonl", ".tables.json.tmp"])
def test_a_full_disk_names_the_file(name, tmp_path):
    def fill(t, e):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).symlink_to("/dev/full")

    with pytest.raises(OSError, match=name.removesuffix(".tmp").lstrip(".")):
        run(tmp_path, hooks=[hook(on_epoch=fill)], metrics={"c": canter.metrics.ConfusionMatrix()})


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    assert "KeyboardInterrupt" in start(tmp_path, "twice", signal.SIGINT).communicate(timeout=120)[1]
    assert reader.read(tmp_path).saves[-1].step == 5


def test_a_second_writer_is_refused_and_a_killed_one_leaves_no_lock(tmp_path):
    process = start(tmp_path, "wait")
    try:
        assert process.stdout.readline() == "waiting\n"
        assert reader.read(tmp_path).state == "running"
        with pytest.raises(canter.RunError, match="in use"):
            finish(tmp_path, False)
    finally:
        process.kill(), process.wait()
    assert "killed" in reader.read(tmp_path).reason
    assert_same(finish(tmp_path, False), finish(None, False))


@pytest.mark.parametrize(
    "options",
    [["--kills", 15], ["--kills", 15, "--stages"], pytest.param(["--kills", 4, "--compile"], marks=pytest.mark.slow)],
)
def test_soak(options):
    assert "the same weights" in python(ROOT / "scripts/soak.py", *options).stdout


def test_saving_by_hand_removes_nothing_of_the_users(tmp_path):
    (tmp_path / "app").mkdir(), (tmp_path / "app/manifest.json").write_text("{}")
    trainer().save(tmp_path / "save.old"), trainer().save(tmp_path / "save")
    (tmp_path / "save/tokenizer.json").write_text("{}")
    before = contents(tmp_path)
    for name in ("app", "save"):
        with pytest.raises(canter.RunError, match="no part of a canter save"):
            trainer().save(tmp_path / name)
    assert contents(tmp_path) == before and (tmp_path / "save.old").exists()
