"""The entries of Whisper, whose own `generate` lets rows affect each other. Pickles name them, so they cannot move."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bi_compile.errors import warn_once
from bi_compile.sampling import for_each_row
from bi_compile.wrapping.entries import Entry, Generation

_OF_ROWS = "language", "decoder_input_ids", "decoder_attention_mask"
_OF_THE_BATCH = "encoder_outputs", "prefix_allowed_tokens_fn"


class Transcription(Generation):
    """Whisper's `generate`. Where its loop would mix the rows, each gets a call of its own."""

    def __call__(self, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
        given = dict(zip(inspect.signature(self.method).parameters, args, strict=False)) | kwargs
        config: Any = self.module.config
        attention = config._attn_implementation
        try:
            if (rows := self._rows_apart(given, seed)) is None:
                return super().__call__(*args, seed=seed, **kwargs)
            return _joined([Generation.__call__(self, **row) for row in rows], self._setting(given, "pad_token_id"))
        finally:
            if config._attn_implementation != attention:  # token timestamps leave it "eager", which has other bits
                config._attn_implementation = attention

    def _setting(self, given: dict[str, Any], name: str) -> Any:
        configs = given.get("generation_config"), self.module.generation_config
        values = given.get(name), *(getattr(each, name, None) for each in configs)
        return next((each for each in values if each is not None), None)

    def _rows_apart(self, given: dict[str, Any], seed: Any) -> list[dict[str, Any]] | None:
        """The arguments of each row's call, or None if the batch stays together."""
        features, mask = given.get("input_features"), given.get("attention_mask")
        if features is None:
            if self._mixes_rows(given, seed) and len((given.get("encoder_outputs") or [()])[0]) > 1:
                self._warn_of_mixing()
            return None
        config: Any = self.module.config
        window, width = 2 * config.max_source_positions, features.shape[-1]
        widths = [width] * len(features) if mask is None else self._own_widths(given, window)
        follows_widths = min(widths) == width or (len(widths) > 1 and min(widths) > window)
        if follows_widths and (len(widths) == 1 or not self._mixes_rows(given, seed, width > window)):
            return None
        returns_steps = self._setting(given, "return_dict_in_generate") and (
            not given.get("return_timestamps") or self._setting(given, "force_unique_generate_call")
        )
        if len(widths) > 1 and (returns_steps or any(given.get(name) is not None for name in _OF_THE_BATCH)):
            self._warn_of_mixing()
            return None
        seeds = [None] * len(widths) if seed is None else for_each_row("seed", seed, len(widths), features.device)
        return [_row_of(given, row, own) | {"seed": seeds[row]} for row, own in enumerate(widths)]

    def _mixes_rows(self, given: dict[str, Any], seed: Any, is_long: bool = False) -> bool:
        """The loop pads earlier text, and confuses its rows when some of them are repeated or have ended."""
        temperature = given.get("temperature")
        return bool(
            self._setting(given, "condition_on_prev_tokens")
            or self._setting(given, "no_speech_threshold") is not None
            or (isinstance(temperature, list | tuple) and len(temperature) > 1)
            or (not isinstance(seed, int | None) and (is_long or self._setting(given, "return_timestamps")))
            or (given.get("return_token_timestamps") and (given.get("stopping_criteria") or given.get("eos_token_id")))
        )

    def _own_widths(self, given: dict[str, Any], window: int) -> list[int]:
        """The frames that each row would have alone. A short one keeps a whole window if the feature extractor has
        filled that with silence, or if its language is to be detected."""
        detects, widths = self._setting(given, "lang_to_id") and not self._setting(given, "language"), []
        for row, length in zip(given["input_features"], given["attention_mask"].sum(-1).tolist(), strict=True):
            is_filled = length < window <= row.shape[-1] and (detects or row[:, length:window].any())
            widths.append(min(window if is_filled else length, row.shape[-1]))
            if row[:, widths[-1] :].any():
                warn_once(
                    "These features come from recordings that were padded to one length, which changes their last "
                    "frames. Call the processor for each recording, and pad its features and its mask with zeros.",
                    self.compiler.owner,
                )
        return widths

    def _warn_of_mixing(self) -> None:
        warn_once(
            "With these settings, Whisper's generate lets the rows of a batch affect each other. Pass one row at a "
            f"time, or leave out return_dict_in_generate, {' and '.join(_OF_THE_BATCH)}.",
            self.compiler.owner,
        )


class TokenTimestamps(Entry):
    """Whisper aligns a row's tokens by all the steps of its batch, also by those after its end."""

    def __call__(self, outputs: Any, *args: Any, num_frames: Any = None, num_input_ids: int, **kwargs: Any) -> Tensor:
        rows, config = len(outputs.sequences), getattr(self.module, "generation_config", None)
        if rows == 1:
            return self.method(outputs, *args, num_frames=num_frames, num_input_ids=num_input_ids, **kwargs)
        ends = torch.tensor(getattr(config, "eos_token_id", None) or [], device=outputs.sequences.device)
        has_ended = torch.isin(outputs.sequences[:, num_input_ids:], ends).cumsum(1) > 0
        times = []
        for row, steps in enumerate(((~has_ended).sum(1) + 1).tolist()):
            frames = None if num_frames is None else num_frames[row : row + 1]
            alone = _steps_of(outputs, row, steps)
            times.append(self.method(alone, *args, num_frames=frames, num_input_ids=num_input_ids, **kwargs))
        return _joined(times, None)


def entries_for(module: nn.Module) -> dict[str, type[Entry]]:
    kind = getattr(sys.modules.get("transformers.models.whisper.generation_whisper"), "WhisperGenerationMixin", ())
    entries: dict[str, type[Entry]] = {"generate": Transcription, "_extract_token_timestamps": TokenTimestamps}
    return entries if isinstance(module, kind) else {}


def _row_of(given: dict[str, Any], row: int, width: int) -> dict[str, Any]:
    own = {name: given[name][row : row + 1] for name in _OF_ROWS if isinstance(given.get(name), Tensor | list | tuple)}
    frames = [name for name in ("input_features", "attention_mask") if given.get(name) is not None]
    return given | own | {name: given[name][row : row + 1, ..., :width] for name in frames}


def _steps_of(outputs: Any, row: int, steps: int) -> Any:
    """What the alignment reads of one row's search."""
    beams = len(outputs.cross_attentions[0][0]) // len(outputs.sequences)
    first, own = row * beams, {"sequences": outputs.sequences[row : row + 1]}
    if "beam_indices" in outputs:
        indices = outputs.beam_indices[row : row + 1]
        own["beam_indices"] = torch.where(indices < 0, indices, indices - first)
    attentions = [[layer[first : first + beams] for layer in step] for step in outputs.cross_attentions[:steps]]
    return type(outputs)(**own, cross_attentions=attentions)


def _joined(results: list[Any], pad: int | None) -> Any:
    """As Whisper pads them: tokens with `pad`, and times with the row's last."""
    if len(results) == 1:
        return results[0]
    if isinstance(results[0], dict):
        pads = {name: pad if name == "sequences" else None for name in results[0]}
        return {name: _joined([each[name] for each in results], pads[name]) for name in pads}
    if isinstance(results[0], list):
        return [segments for each in results for segments in each]
    width = max(each.shape[1] for each in results)
    if pad is not None:  # Whisper gives floats for a row without tokens
        return torch.cat([functional.pad(each.long(), (0, width - each.shape[1]), value=pad) for each in results])
    filled = (each if each.shape[1] else each.new_zeros(len(each), 1) for each in results)
    return torch.cat([each[:, torch.arange(width).clamp(max=each.shape[1] - 1)] for each in filled])
