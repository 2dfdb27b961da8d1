"""Each metric gives the same figure at any batch size and on any number of processes."""

from canter.history.confusion import Confusion
from canter.metrics.ranking import ROCAUC, AveragePrecision
from canter.metrics.ready import MAE, R2, RMSE, Accuracy, ConfusionMatrix, Metric, Perplexity, TopK
from canter.metrics.whole import Whole

__all__ = [
    "MAE", "R2", "RMSE", "ROCAUC", "Accuracy", "AveragePrecision", "Confusion", "ConfusionMatrix", "Metric",
    "Perplexity", "TopK", "Whole",
]  # fmt: skip
