"""The two ways to run a traced graph: as a listing of torch's own kernels, or as native code."""
