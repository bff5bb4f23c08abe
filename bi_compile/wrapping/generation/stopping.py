"""When a row stops. transformers' own criteria are asked about each token, and the caller's about each whole step."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.wrapping.generation.inputs import uploaded
from bi_compile.wrapping.generation.transcript import Transcript
from bi_compile.wrapping.generation.trial import Unserved


class Stops:
    """`most` is the length of the longest answer. `pad` follows a row's end, and is None if the row goes on instead."""

    def __init__(self, criteria: list[Any], config: Any, prompts: Tensor, most_rows: int) -> None:
        library = sys.modules["transformers.generation.stopping_criteria"]
        kinds = library.MaxLengthCriteria, library.EosTokenCriteria, library.StopStringCriteria
        lengths, ends, self.strings = ([each for each in criteria if type(each) is kind] for kind in kinds)
        self.others = library.StoppingCriteriaList(each for each in criteria if type(each) not in kinds)
        self.most = max(min(each.max_length for each in lengths) - prompts.shape[1], 1)
        self.ends, self.shown = [token for each in ends for token in each.eos_token_id.flatten().tolist()], prompts
        self.pad = int(config._pad_token_tensor) if ends and config._pad_token_tensor is not None else None
        if any(isinstance(each, library.MaxTimeCriteria) for each in criteria):
            raise Unserved("the call has a max_time")
        if self.pad is None and (ends or self.others):
            raise Unserved("the call has stopping_criteria=, and the model has no eos_token_id")
        if self.others and config.return_dict_in_generate and config.output_scores:
            raise Unserved("the call has stopping_criteria=, which may read its scores")
        if self.others and len(prompts) > most_rows:
            raise Unserved(f"the call has stopping_criteria=, and more than the {most_rows} rows of a step")

    def at_tokens(self, transcript: Transcript, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Whether each of these tokens is its row's last."""
        tokens, places = transcript.tokens, transcript.width + steps
        found = (steps + 1 >= self.most) | np.isin(tokens[rows, places], self.ends)
        for strings in self.strings:
            lengths = np.minimum(places + 1 - transcript.pads[rows], strings.maximum_token_len)
            for length in set(lengths.tolist()):
                (chosen,) = np.nonzero(lengths == length)
                columns = places[chosen, None] + np.arange(1 - length, 1)
                with state.suspended():
                    found[chosen] |= strings(torch.from_numpy(tokens[rows[chosen, None], columns]), None).numpy()
        return found

    def at_column(self, column: np.ndarray) -> np.ndarray:
        """The rows that the caller's criteria stop. It takes each step's tokens in turn."""
        with state.suspended():
            shown = torch.cat([self.shown, uploaded(column, self.shown.device)[:, None]], 1)
        found, self.shown = self.others(shown, None), shown
        return np.nonzero(found.cpu().numpy())[0]
