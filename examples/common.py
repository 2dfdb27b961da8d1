"""The examples' command line."""

import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, help="stop after this many steps")


def length(**full):
    """`fit`'s totals: the example's own, or a few steps with --steps."""
    steps = parser.parse_args().steps
    return {"steps": steps} if steps else full
