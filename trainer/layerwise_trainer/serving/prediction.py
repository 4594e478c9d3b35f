"""A model's answers for files of any size, one batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerwise_trainer.data.image_folder import ImageFiles
from layerwise_trainer.data.order import Selection
from layerwise_trainer.data.source import ONLY, IndexedSource
from layerwise_trainer.data.split import Feed, FittedSplit, Part, in_batches
from layerwise_trainer.data.storage import Array
from layerwise_trainer.ensemble.prediction import buffer_rows
from layerwise_trainer.serving.examples import fitted_to, open_inputs
from layerwise_trainer.serving.saved import Saved


class Answers(NamedTuple):
    inputs: Sequence[object]
    """For each example its image file, or else its number among all the examples given, from 0."""
    outputs: list[Array]
    """For each of the model's outputs: probabilities where it classifies, and its values otherwise."""


@dataclass(frozen=True)
class Prediction:
    saved: Saved
    splits: Sequence[tuple[IndexedSource, FittedSplit]]

    @property
    def count(self) -> int:
        return sum(source.count for source, _ in self.splits)

    def __iter__(self) -> Iterator[Answers]:
        size, done = buffer_rows(self.saved.model) or self.saved.rows_per_batch(), 0
        for source, split in self.splits:
            for rows in in_batches(source.count, size):
                # One batch is gone before the next is read, since each may fill half of the memory.
                outputs = self._outputs(next(split.read([rows])).inputs, rows.stop - rows.start)
                if isinstance(source, ImageFiles):
                    yield Answers(source.take(np.arange(rows.start, rows.stop)).inputs[ONLY].tolist(), outputs)
                else:
                    yield Answers(range(done + rows.start, done + rows.stop), outputs)
            done += source.count

    def _outputs(self, inputs: Any, count: int) -> list[Array]:
        """An ensemble's buffer is evaluated in slices, whose activations reuse the same memory."""
        size = self.saved.rows_per_batch()
        slices = [inputs] if count <= size else [inputs[start : start + size] for start in range(0, count, size)]
        return [np.concatenate(parts) for parts in zip(*map(self.saved.answer, slices), strict=True)]


def predict(saved: Saved, paths: Sequence[Path]) -> Prediction:
    """Checks that the files fit the model. The work is done as the result is iterated."""
    splits = [
        (source, FittedSplit(Part(source, Selection(source.count)), Feed(fitted_to(source, saved.preprocessing))))
        for source in open_inputs(paths, saved.preprocessing)
    ]
    return Prediction(saved, splits)
