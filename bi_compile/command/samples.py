"""The inputs of `--save` and `--against`. Each sample runs alone, since results at padding are unspecified."""

from typing import Any

import torch

from bi_compile.command import WrongCall
from bi_compile.command.noise import noise
from bi_compile.command.records import Sample
from bi_compile.command.scoring import Inputs


def samples_of(batches: list[Inputs]) -> list[Sample]:
    samples = []
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            row = dict(zip(batch, values, strict=True))
            if (mask := row.pop("attention_mask", None)) is not None:
                row["input_ids"] = row["input_ids"][mask.bool()]
            tokens = {name: x.tolist() for name, x in row.items() if not x.is_floating_point()}
            samples.append(
                Sample(tokens=tokens, noise={name: [*row[name].shape] for name in row if name not in tokens})
            )
    return samples


def check_replayable(saved: list[Sample], made: list[Sample], model: Any, has_prompts: bool) -> None:
    """`made` are those that `--save` would choose here."""

    def kinds(sample: Sample) -> str:
        return " and ".join(sorted([*sample["tokens"], *(f"{name} {size}" for name, size in sample["noise"].items())]))

    def texts(samples: list[Sample]) -> list[list[int]]:
        return [sample["tokens"].get("input_ids", []) for sample in samples]

    if kinds(saved[0]) != kinds(made[0]):
        raise WrongCall(f"the file's inputs are {kinds(saved[0])}, but this model takes {kinds(made[0])}.")
    if has_prompts and texts(saved) != texts(made):
        raise WrongCall(
            "the prompts or the tokenizer differ from the file's. Leave --prompts out to run the file's own tokens."
        )
    largest = max((token for sample in saved for tokens in sample["tokens"].values() for token in tokens), default=0)
    if largest and largest >= (size := model.config.get_text_config(decoder=True).vocab_size) and saved != made:
        raise WrongCall(f"the file's inputs have the token {largest}, but this model has only {size} tokens.")


def inputs_of(samples: list[Sample], model: Any) -> list[Inputs]:
    batches = []
    for number, sample in enumerate(samples):
        batch = {name: torch.tensor(tokens) for name, tokens in sample["tokens"].items()}
        batch |= {name: noise(f"{name} {number}", size, 1.7).to(model.dtype) for name, size in sample["noise"].items()}
        if "input_ids" in batch:
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batches.append({name: values[None].to(model.device) for name, values in sorted(batch.items())})
    return batches
