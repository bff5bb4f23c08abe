"""The prompts of one call with their answers so far."""

import numpy as np

from bi_compile.wrapping.generation.scheduler import Request


class Transcript:
    """`tokens` is laid out as `generate` returns it. `pad` follows a row's end. If it is None, the row goes on instead.

    Either lasts until the last row has stopped.
    """

    def __init__(self, prompts: np.ndarray, pads: np.ndarray, pad: int | None) -> None:
        self.tokens, self.width, self.pads, self.pad = prompts, prompts.shape[1], pads, pad
        self.counts = np.zeros(len(prompts), np.int64)  # of each answer
        self.is_over = np.zeros(len(prompts), bool)

    @property
    def steps(self) -> int:
        return int(self.counts.max())

    def make_room(self, steps: int) -> None:
        self.tokens = np.pad(self.tokens, ((0, 0), (0, max(self.width + steps - self.tokens.shape[1], 0))))

    def request(self, row: int, steps: int) -> Request:
        """For the row's answer, from where it stands up to so many tokens."""
        prompt = self.width - int(self.pads[row])
        known = prompt + int(self.counts[row])
        return Request(row, self.tokens[row, self.pads[row] :], prompt, known, known - 1, prompt + steps - 1)

    def steps_of(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The places in the answers of the tokens that follow these positions."""
        return positions + 1 + self.pads[rows] - self.width

    def has_column(self, step: int) -> bool:
        return step < self.steps and bool(((self.counts > step) | (self.is_over & (self.pad is not None))).all())

    def column(self, step: int) -> np.ndarray:
        return np.where(self.counts > step, self.tokens[:, self.width + step], self.pad or 0)

    def sequences(self) -> np.ndarray:
        """Once all rows are over. It also leaves the padding in `tokens`."""
        answers = self.tokens[:, self.width : self.width + self.steps]
        answers[np.arange(self.steps) >= self.counts[:, None]] = self.pad or 0
        return self.tokens[:, : self.width + self.steps]
