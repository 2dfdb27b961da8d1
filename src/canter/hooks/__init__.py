"""Ready hooks."""

from canter.hooks.average import MovingAverage
from canter.hooks.loggers import MLflow, TensorBoard
from canter.hooks.stopping import EarlyStop, TimeLimit

__all__ = ["EarlyStop", "MLflow", "MovingAverage", "TensorBoard", "TimeLimit"]
