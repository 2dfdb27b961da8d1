"""General rewrites of operations that eager PyTorch or its compiler runs slowly. Each keeps the maths."""
