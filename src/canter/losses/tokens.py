"""Hugging Face models: their labels, and which logits each is for. A class's name does not tell, but its loss does."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from canter.losses.torch_losses import IGNORED

_CACHE_FIELDS = ("cache", "past_key_values", "cache_params")  # the name depends on the model and the release


def is_hugging_face(thing: Any) -> bool:
    return any(kind.__module__.startswith(("transformers.", "peft.")) for kind in type(thing).__mro__)


def without_cache(output: Any) -> Any:
    """A language model's output, less what it keeps for generating the next token. That is large, and has no rows."""
    if not (isinstance(output, dict) and is_hugging_face(output) and any(key in _CACHE_FIELDS for key in output)):
        return output
    return type(output)(**{key: value for key, value in output.items() if key not in _CACHE_FIELDS})


def without_labels(model: nn.Module, inputs: Any) -> Any:
    """A Hugging Face model takes labels only for its loss, unless it must make its decoder's inputs from them."""
    if not (isinstance(inputs, Mapping) and is_hugging_face(model)):
        return inputs
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    needs_them = has_decoder and "decoder_input_ids" not in inputs
    return inputs if needs_them else {key: value for key, value in inputs.items() if key != "labels"}


def shifted(labels: Tensor) -> Tensor:
    """Each position's next label."""
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED)


@torch.no_grad()
def possible_shifts(
    model: nn.Module, result: Any, loss: Tensor, logits: Tensor, labels: Tensor, weight: Tensor | None
) -> list[bool]:
    """Those of "not shifted" (False) and "shifted" (True) under which the cross-entropy is the model's loss.

    `weight` is that of each class, if the model's loss has them.
    """
    log_probabilities = logits.float().log_softmax(-1).flatten(0, -2)
    losses, weight = [loss.float()], None if weight is None else weight.float()
    if isinstance(balance := getattr(result, "aux_loss", None), Tensor):  # a mixture of experts adds this term
        losses.append(losses[0] - balance * getattr(model, "router_aux_loss_coef", 0))
    close = {"rtol": 8 * max(torch.finfo(loss.dtype).eps / 4, 2e-6), "atol": 1e-6, "equal_nan": True}
    found = []
    for shift in (False, True):
        ours = F.nll_loss(log_probabilities, (shifted(labels) if shift else labels).flatten(), weight)
        if any(torch.allclose(ours, each, **close) for each in losses):  # type: ignore[arg-type]
            found.append(shift)
    return found
