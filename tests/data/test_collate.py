import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from canter.data.collate import as_torch_does

FIELDS = [
    lambda n: np.full((2, 3), n, np.float32).T,
    lambda n: np.array(n > 1),
    lambda n: np.full(2, n, np.int16 if n % 2 else np.float64),
    lambda n: (np.full(1, n, np.uint8), n, n / 2),
    lambda n: {"x": np.ones(2), "y": [torch.tensor(n)]},
    lambda n: f"row {n}",
]


@given(fields=st.lists(st.sampled_from(FIELDS), max_size=3), count=st.integers(1, 4))
def test_the_quick_way_gives_torchs_own_batch(fields, count):
    rows = [tuple(field(n) for field in fields) for n in range(count)]
    assert repr(as_torch_does(rows)) == repr(default_collate(rows))


@pytest.mark.parametrize("rows", [[(1, 2), (1,)], [(np.ones(2),), (np.ones(3),)]])
def test_and_torchs_own_errors(rows):
    with pytest.raises(RuntimeError, match="equal size"):
        as_torch_does(rows)
