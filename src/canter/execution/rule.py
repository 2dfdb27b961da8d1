"""The rule that picks a tier: what each would cost, by a model that is fitted to the benchmarks.

Times are in seconds on a reference machine. Only their ratios matter, so the rule holds on a slower or faster one.
"""

from dataclasses import dataclass

import torch

from canter.execution.cost import Cost
from canter.execution.plan import TIERS

_WORTH_A_DETOUR = 0.95  # traced steps come before native ones only if the job then takes less than this share


@dataclass(frozen=True)
class Times:
    """By tier."""

    step: dict[str, float]
    start: dict[str, float]  # with nothing in any cache
    beside_compiler: float = 0.0  # of a traced step that leaves the compiler a core
    load: float = 0.0  # of native code that the compiler has finished

    def total(self, tier: str, steps: float) -> float:
        return self.start[tier] + steps * self.step[tier]

    def break_even(self, tier: str, lower: str) -> float:
        saving = self.step[lower] - self.step[tier]
        return (self.start[tier] - self.start[lower]) / saving if saving > 0 else float("inf")


# By tier: the seconds of each step and of each call in it, and the share of the traffic to memory that is left.
_WHOLE = {"eager": (150e-6, 9e-6, 1.0), "traced": (20e-6, 3.8e-6, 0.58), "native": (0.0, 1.3e-6, 0.35)}
_GUARDS = 300e-6  # in each step of a graph, unless steps run back to back
_PIECES = _WHOLE | {"traced": (600e-6, 7e-6, 0.7), "native": (600e-6, 5e-6, 0.5)}
_BYTES, _FLOPS = 3.85e9, 65e9  # a second, on one thread
# The seconds to build a graph, and those for each call in it. A process's first trace takes a little longer. That
# is left out, since later trainers of the same model start at once, and the rule may not ask whether there are any.
_START = {"eager": (0.0, 0.0), "traced": (0.35, 0.002), "native": (6.0, 0.075)}
_CHECKS = 15  # eager steps that take as long as a graph's first few checks


def _step(cost: Cost, tier: str, threads: int, whole: bool = True) -> float:
    fixed, each_call, traffic = (_WHOLE if whole else _PIECES)[tier]
    if tier == "traced" and not cost.rewritten:  # the listing makes the same passes over memory as eager code
        traffic = 1.0
    return fixed + cost.calls * each_call + (traffic * cost.bytes / _BYTES + cost.flops / _FLOPS) / threads


def _start(cost: Cost, tier: str, sizes_vary: bool) -> float:
    fixed, each_call = _START[tier]
    checks = _CHECKS * _step(cost, "eager", torch.get_num_threads()) if tier != "eager" else 0
    return fixed + cost.calls * each_call * (2 if sizes_vary else 1) + checks


def of_training(costs: list[Cost], accumulate: int, sizes_vary: bool, whole: bool, in_bursts: bool) -> Times:
    """There is a cost for each phase. Unless the step is `whole`, it runs in pieces."""
    threads = torch.get_num_threads()
    guards = 0 if in_bursts and accumulate == len(costs) == 1 else _GUARDS

    def seconds(tier: str, threads: int) -> float:
        return accumulate * sum(_step(cost, tier, threads, whole) + guards * (tier != "eager") for cost in costs)

    step = {tier: seconds(tier, threads) for tier in TIERS}
    start = {tier: sum(_start(cost, tier, sizes_vary) for cost in costs) for tier in TIERS}
    return Times(step, start, seconds("traced", max(1, threads - 1)), load=1 + 2.5 * start["traced"])


def of_reading(cost: Cost, sizes_vary: bool) -> Times:
    threads = torch.get_num_threads()
    step = {tier: _step(cost, tier, threads) - _WHOLE[tier][0] for tier in TIERS}
    return Times(step, {tier: _start(cost, tier, sizes_vary) for tier in TIERS})


def best_tier(times: Times, steps: float, highest: str) -> str:
    return min(TIERS[: TIERS.index(highest) + 1], key=lambda tier: times.total(tier, steps))


def traced_steps_before_native(times: Times, steps: int, may_stop_early: bool) -> int | None:
    """How many traced steps can run while the compiler works, if that is the quickest way to the end."""
    waiting = 1.3 * times.start["native"]  # the compiler has one core
    before = round(waiting / times.beside_compiler)
    total = times.start["traced"] + waiting + times.load + (steps - before) * times.step["native"]
    at_once = float("inf") if may_stop_early else _WORTH_A_DETOUR * times.total("native", steps)
    is_quickest = total < min(times.total("eager", steps), times.total("traced", steps), at_once)
    return before if 0 < before < steps and is_quickest else None
