"""`Batches(cache=)`: each row of a `Dataset` is loaded once."""
