"""One call of `fit`, around the loop."""
