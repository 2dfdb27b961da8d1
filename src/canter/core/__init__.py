"""Small things that every other part uses: errors, seeds, nested values, batches, progress, signals."""
