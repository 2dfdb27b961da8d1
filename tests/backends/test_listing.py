"""A listing gives what the function that was traced gives, call after call."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.backends.program import Program
from canter.private.fx import Trace


def listed(fn, *examples, kept=0, varying=()):
    program = Program(Trace(fn, list(examples), varying, native=False), kept)
    run = program.bind(*examples[:kept])

    def call(*fresh):
        program.spoil_scratch()
        outputs = run(*fresh)
        program.spoil_scratch()
        return program.trace.unflatten(outputs)

    return call


# Each takes two 4×4 tensors.
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * 0.5 - b,
    lambda a, b: a.relu(),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.t(),
    lambda a, b: a.t() * a,
    lambda a, b: a.clone(),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.t().mul_(0.5),
    lambda a, b: a[1:2].expand(4, 4) + 0,
    lambda a, b: torch.cat([a[:1], b[1:]]),
    lambda a, b: a.softmax(0),
    lambda a, b: a / (b.abs().sum() + 1).sqrt(),
    lambda a, b: torch.where(a.sum() > b[0, 0], a, b),
    lambda a, b: torch.ones_like(a).tril(),
    lambda a, b: torch.zeros_like(a).index_add_(0, torch.tensor([1, 1, 0, 3]), b),
    lambda a, b: a.double().sin().float(),
    lambda a, b: F.layer_norm(a, (4,), eps=0.1).add_(1),
    lambda a, b: (a[0, 0].add_(b[1, 1] * 2), a)[1],
    lambda a, b: (a[0] * b[:, 1]).unsqueeze(0) + a,
    lambda a, b: (a @ b[0]).unsqueeze_(1) * b,
]


@settings(max_examples=150)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(range(len(OPERATIONS))), st.integers(0, 99), st.integers(0, 99)), max_size=9
    ),
    results=st.lists(st.integers(0, 99), min_size=1, max_size=3),
)
def test_any_mix_of_views_writes_and_constants(steps, results):
    def fn(kept, fresh):
        values = [kept, fresh]
        for operation, one, other in steps:
            values.append(OPERATIONS[operation](values[one % len(values)], values[other % len(values)]))
        return [values[-1], *(values[at % len(values)] for at in results)]

    generator = torch.Generator().manual_seed(0)
    ours, batches = torch.randn(4, 4, generator=generator), torch.randn(3, 4, 4, generator=generator)
    theirs, run = ours.clone(), listed(fn, ours, batches[0].clone(), kept=1)
    got, expected = [run(batch.clone()) for batch in batches], [fn(theirs, batch.clone()) for batch in batches]
    torch.testing.assert_close([ours, got], [theirs, expected], rtol=1e-4, atol=1e-4)


FORMULAS = {
    "sums": lambda a, b: [a + b, a - b, 1 - a, -a, a.abs(), a * b, torch.stack([a, b]) + 1],
    "quotients": lambda a, b: [a / b, 1 / a, a**b, a**2, 2**b, a.sqrt(), a.rsqrt()],
    "logic": lambda a, b: [(a < b) | ~(a == b) & (a >= 0), torch.where(a > b, a, 0), (a != a).long() + (b <= 1)],
    "casts": lambda a, b: [a.float(), a.float() == 0.1, (a > 0).double()],
}
NUMBERS = [0.0, -0.0, 0.1, -2.5, 3.0, 1e300, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("name", FORMULAS)
def test_single_numbers_follow_torch_at_zero_infinity_and_nan(name):
    numbers = torch.tensor(NUMBERS, dtype=torch.float64).unbind()
    run = listed(FORMULAS[name], numbers[0].clone(), numbers[0].clone())
    for a in numbers:
        for b in numbers:
            torch.testing.assert_close(run(a, b), FORMULAS[name](a, b), equal_nan=True)


def test_sizes_may_vary():
    def fn(weight, x):
        return (x @ weight).relu().view(-1, 2).mean(0) * x.shape[0] + torch.arange(x.shape[0]).sum()

    weight = torch.randn(3, 4)
    run = listed(fn, weight, torch.randn(5, 3), kept=1, varying=[[], [0]])
    for x in (torch.randn(rows, 3) for rows in (5, 2, 9)):
        torch.testing.assert_close(run(x), fn(weight, x))


def test_temporaries_share_memory():
    def fn(x):
        for _ in range(30):
            x = (x @ x).tanh() + x
        return x

    program = Program(Trace(fn, [torch.randn(64, 64)], (), native=False), kept=0)
    assert len(program.scratch) == 2
