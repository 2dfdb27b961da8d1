import ast

import torch

from canter.private.scratch import hoisted

SOURCE = """
def call(x):
    small = make(4)
    view = flat(small)
    large = make(1 << 23)
    sized = make(len(x))
    behind = make(2)
    result = make(3)
    reused = result; del result
    aliased = behind.view(1, 2)
    seen.append((view, large, sized))
    del small
    return (reused, aliased)
"""


def test_only_small_fixed_temporaries_are_made_once():
    seen = []
    scope = {"make": torch.empty, "flat": torch.flatten, "seen": seen}
    call, _ = hoisted(ast.parse(SOURCE).body[0], scope, {"make", "flat"})
    first, second = (call([1]) + seen[-1] for _ in range(2))
    assert [a.data_ptr() == b.data_ptr() for a, b in zip(first, second)] == [False, False, True, False, False]
