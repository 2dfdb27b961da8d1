"""The history."""

import pytest
from support import classes, trainer

DATA = classes()


def test_the_history_as_a_frame():
    history = trainer().fit(DATA, DATA, epochs=2, batch_size=8)
    assert history.to_pandas()["val/loss"].tolist() == history["val/loss"]
    with pytest.raises(KeyError, match="train/loss"):
        history["loss"]
