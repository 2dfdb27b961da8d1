"""Rewrites of operations that torch or its compiler runs slowly. Each keeps the maths, and is listed in `registry`."""
