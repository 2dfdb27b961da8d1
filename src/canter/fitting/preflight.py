"""What a fit can find out about its data before the first step, so that it does not fail an epoch later."""

from canter.arguments import FitArguments
from canter.core.tensors import has_lazy_layers
from canter.data.source import Source
from canter.history import best
from canter.history.wording import is_of_validation
from canter.hooks.stopping import EarlyStop
from canter.losses.carry import Carry
from canter.losses.torch_losses import LabelRange
from canter.parts import Parts
from canter.state import modes


def deciding_figure(parts: Parts, arguments: FitArguments, splits: dict[str, Source]) -> tuple[str | None, int]:
    """The figure that decides the best weights, and its direction: as asked, or as early stopping has it."""
    stoppers = [hook for hook in parts.hooks.all if isinstance(hook, EarlyStop) and is_of_validation(hook.monitor)]
    watched = [_in_splits(hook.monitor, splits) for hook in stoppers]
    if arguments.best is None and not splits:
        return None, 1
    if arguments.best is None and stoppers:
        return watched[0], stoppers[0].sign
    name = _in_splits(arguments.best or "val/loss", splits)
    return name, best.direction(name, arguments.best_mode)


def _in_splits(name: str, splits: dict[str, Source]) -> str:
    sets = [split or "val" for split in splits]
    name = best.resolve(name, [f"{split}/loss" for split in sets])
    if sets and is_of_validation(name) and name.partition("/")[0] not in sets:
        raise ValueError(f"{name!r} is to be watched, but the figures of validation begin with {', '.join(sets)}.")
    return name


def tell_losses(parts: Parts, source: Source, splits: dict[str, Source]) -> None:
    """With the range of all the labels, the first step can refuse one that comes later."""
    named = {f"labels of split {split!r}" if split else "validation labels": val for split, val in splits.items()}
    found = {what: each.label_range() for what, each in ({"labels": source} | named).items()}
    ranges = [
        LabelRange(*each, f"The {what} run from {each[0]} to {each[1]}. ") for what, each in found.items() if each
    ]
    has_weights = any(each.weights is not None for each in (source, *splits.values()))
    for phase in parts.phases:
        phase.loss_fn.expect(tuple(ranges), has_weights, source.augment)


def check_carries(parts: Parts, source: Source, splits: dict[str, Source]) -> None:
    """Where some batch has another number of rows than the first, the objective is tried on it with its carry."""
    model = parts.state.model
    if not parts.state.carries or has_lazy_layers(model) or parts.config.sharded:
        return
    passes = [each.first_and_last() for each in (source, *splits.values())]
    if len({micro_batch.rows for batches in passes for micro_batch in batches}) < 2:
        return
    for executor in parts.eager_executors(parts.config):
        for at, batches in enumerate(passes if executor.phase.carry.is_used else ()):
            carry = Carry(executor.phase.loss_fn.loss, parts.world.device)
            with modes.evaluating(model) if at else parts.state.modes.training(trial=True):
                for micro_batch in batches:
                    carry.keep(executor.model.rehearse(carry.onto(micro_batch), training=not at).carry)
