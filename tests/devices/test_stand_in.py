"""Runs other tests again, on the stand-in for a GPU. It cannot be taken out of a process, so they get their own."""

import pytest
from support import ROOT, python

FILES = {
    "the device itself": "devices/test_on_a_device.py",
    "numbers and hooks": "test_step.py test_loop.py losses/test_criterion.py losses/test_function.py metrics "
    "optim hooks/test_base.py",
    "data and resuming": "data/test_forms.py images losses/test_weights.py losses/test_carry.py losses/test_results.py "
    "passes/test_splits.py passes/test_predict.py runs/test_stages.py runs/test_frozen.py runs/test_resume.py",
}
# These would take a while, and have nothing more to show of a device.
LEFT_OUT = "anywhere workers compiled LBFGS thinned peak_memory"


@pytest.mark.parametrize("name", FILES)
def test_on_the_stand_in(name, tmp_path):
    chosen = " and ".join(f"not {word}" for word in LEFT_OUT.split())
    options = "-q", "--stand-in", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", "-k", chosen
    assert " passed" in python("-m", "pytest", *options, *FILES[name].split(), cwd=ROOT / "tests").stdout
