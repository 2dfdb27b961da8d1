"""Interleaved rounds, and tables of what they gave."""

import statistics
import time


def interleave(contenders, rounds):
    """Seconds for each round of each function, after a round to warm up; and what each returned last."""
    seconds, results = {name: [] for name in contenders}, {}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            time.sleep(0.02)  # the last contender's threads are still spinning
            began = time.perf_counter()
            results[name] = run()
            seconds[name].append(time.perf_counter() - began)
    return {name: each[1:] for name, each in seconds.items()}, results


def ratios(seconds, name, base="plain"):
    """How many times faster than `base`, round by round."""
    return [theirs / ours for theirs, ours in zip(seconds[base], seconds[name])]


def spread(values):
    """The median, with half the distance between the quartiles."""
    low, middle, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
    return f"{middle:.2f} ±{(high - low) / 2:.2f}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heads(title, *cells):
    print(f"\n{title}\n")
    row(*cells)
    print("|" + "---|" * len(cells))
