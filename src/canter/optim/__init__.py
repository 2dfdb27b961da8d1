"""The update rules of the classic trainers, and parameter groups that spare biases from decay."""

from canter.optim.classic import ClassicSGD, spare_biases

__all__ = ["ClassicSGD", "spare_biases"]
