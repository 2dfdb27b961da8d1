"""Losses, and the counts that they are means over."""
