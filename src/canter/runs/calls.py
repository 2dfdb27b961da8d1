"""What one call of `fit` adds to a job: its data, its totals, how it validates, and any optimizer of its own."""

from dataclasses import dataclass

from canter.data.source import Source
from canter.data.streams import Stream
from canter.runs import job
from canter.runs.job import Settings
from canter.state.stage import PREFIX

_NOT_OF_TRAINING_DATA = ("validation data", "validate_", "best", PREFIX)


@dataclass(frozen=True)
class Change:
    """From one call to the next."""

    anything: bool  # apart from the totals
    same_call: bool  # not even the totals
    new_data: bool
    new_validation: bool


class Describer:
    """A dataset or a sampler may change as it is read, as one with a cache does. A rerun does not read it for the fits
    that are done. So data that is as the last fit left it is described as that fit found it.
    """

    def __init__(self) -> None:
        self.found: dict[tuple[str, int], Settings] = {}  # by the use of the data, and the bytes that were looked at
        self.left: dict[tuple[str, int], Settings] = {}
        self.in_use: dict[tuple[str, int], Source] = {}

    def _of(self, use: str, source: Source, budget: int) -> Settings:
        now = source.describe(budget)
        if source.may_change_as_read:
            self.in_use[use, budget] = source
            if now != self.left.get((use, budget)):
                self.found[use, budget] = now
            return dict(self.found[use, budget])
        return now

    def note_end(self) -> None:
        self.left = {key: source.describe(key[1]) for key, source in self.in_use.items()}
        self.in_use = {}

    def describe(self, source: Source, splits: dict[str, Source], arguments: Settings, is_saved: bool) -> Settings:
        """Every process calls this. Only a run that `is_saved` needs the fuller checksum."""
        training = self._of("train", source, job.SAMPLE_BYTES)
        training["data.sample"] = [training["data"], training.get("data.loaded")]
        training |= {} if source.augment is None else {"augment": job.label(source.augment)}
        if is_saved:
            training |= self._of("train", source, job.CHECKED_BYTES)
        validation: Settings = {} if splits else {"validation data": None}
        for split, val in splits.items():
            about = self._of(f"val {split}", val, job.CHECKED_BYTES)
            named = {
                f"validation {key} {split}".strip(): value for key, value in about.items() if key.startswith("data")
            }
            validation |= named

        by_process = source.context.world.gather((training, validation))
        for at, given in enumerate(([source], splits.values())):
            are_rows = not any(isinstance(each, Stream) for each in given)
            if are_rows and any(each[at] != by_process[0][at] for each in by_process):
                raise ValueError(
                    "The processes were given different rows. Give each all the rows, in the same order, and canter "
                    "splits every batch; or give each its own ready batches."
                )
        training, validation = by_process[0]
        return job.label(training | validation | arguments)


def compare(then: Settings, now: Settings, other_validation: bool) -> Change:
    """`other_validation`: that data is another object than before, and no checksum can see into it."""
    changed = set(job.stage_changes(then, now))
    if "data.sample" in then:  # the fuller checksum is taken only with a run_dir, which must change no bit
        changed -= {"data", "data.loaded"}
    same_call = not changed and all(now[total] == then[total] for total in job.TOTALS)
    new_data = any(not key.startswith(_NOT_OF_TRAINING_DATA) for key in changed)
    new_validation = any(key.startswith("validation data") for key in changed) or (other_validation and not same_call)
    return Change(bool(changed), same_call, new_data, new_validation and bool(then))
