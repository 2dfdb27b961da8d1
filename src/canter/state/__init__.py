"""All that a run is between two steps, and so all that is saved."""
