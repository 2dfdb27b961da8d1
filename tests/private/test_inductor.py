"""The compiler and its cache, as machines really have them."""

import pytest
from support import python

SCRIPT = """
import pytest
import support, canter.execution.rule
canter.execution.rule._start, canter.execution.rule._GUARDS = lambda *args: 0, 0
fitted = support.against_plain(support.mlp(), support.classes(), 8)
print(fitted.plan.compiled, fitted.plan.reason, [p.tolist() for p in fitted.model.parameters()])
"""


def test_no_compiler(tmp_path):
    output = python("-c", SCRIPT, CXX=str(tmp_path / "none"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).stdout
    assert output.startswith("False") and "compiler" in output


@pytest.mark.slow
def test_a_cold_warm_or_damaged_cache_gives_the_same_bits(tmp_path):
    cold, warm = (python("-c", SCRIPT, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).stdout for _ in "ab")
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.write_bytes(b"damaged")
    assert (
        cold.startswith("True") and cold == warm == python("-c", SCRIPT, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).stdout
    )


@pytest.mark.slow
def test_an_unwritable_cache(tmp_path):
    for name in ["fxgraph", "aotautograd", "locks"]:  # files where it needs folders stop even root
        (tmp_path / name).touch()
    assert python("-c", SCRIPT, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).stdout.startswith("True")
