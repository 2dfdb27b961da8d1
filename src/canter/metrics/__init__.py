"""Metrics are sums that merge, so each gives the same figure at any batch size and on any number of processes."""

from canter.history.confusion import Confusion
from canter.metrics.ready import MAE, RMSE, Accuracy, ConfusionMatrix, Metric, Perplexity, TopK

__all__ = ["MAE", "RMSE", "Accuracy", "Confusion", "ConfusionMatrix", "Metric", "Perplexity", "TopK"]
