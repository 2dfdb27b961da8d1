"""Passes over data that change nothing: validation, `evaluate`, `predict`, and the export of what `predict` runs."""
