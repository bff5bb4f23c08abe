"""Wall time of whole, warm calls of `generate`, at a model's real depth."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import bi_compile
from benchmarks import models
from benchmarks.timing import Row, copy_bandwidth, wall_microseconds
from benchmarks.turns import Measure, in_turn

PROMPT, STEPS = 64, 256  # of the calls that give the time of a token
STOCK_ROWS = 128  # in one call of stock `generate`, whose cache has the longest row's length for all
DECODES = {"qwen3-1.7b": (1, 16), "llama-8b": (1, 32), "gemma2-2b": (1, 16)}  # with their batch sizes


class Job(NamedTuple):
    prompts: int
    lengths: tuple[int, int]  # the shortest and the longest prompt
    answers: tuple[int, int]
    samples: int = 1


JOBS = {
    "512 prompts of 20 to 1,000 tokens, answers of 10 to 500": Job(512, (20, 1000), (10, 500)),
    "32 prompts of 1,000 tokens, 8 samples of 64 each": Job(32, (1000, 1000), (64, 64), 8),
}
TENFOLD = Job(5120, (20, 1000), (10, 500))
CPU_JOB = Job(32, (10, 200), (8, 64))


def _decode(name: str, batch: int, who: str) -> Measure:
    model = models.build(name, torch.bfloat16, "cuda")
    settings = {"min_new_tokens": STEPS, "max_new_tokens": STEPS, "do_sample": False, "pad_token_id": 0}
    settings |= {} if who == "ours" else {"cache_implementation": "static"}
    model = bi_compile.wrap(model, compile=True) if who == "ours" else model
    ids = models.tokens(model, batch, PROMPT)
    call = functools.partial(model.generate, ids, attention_mask=torch.ones_like(ids), **settings)
    call()

    def measure() -> list[Row]:
        floor = models.decoded_bytes(model, batch, PROMPT + STEPS // 2) / copy_bandwidth()
        return [{f"{who}, µs": wall_microseconds([call], rounds=3)[0] / STEPS, "floor, µs": floor}]

    return measure


def _answer(model: Any, job: Job, who: str) -> int:
    """Returns the number of real tokens. Random weights draw stop tokens evenly, halfway on average if not cut off."""
    torch.manual_seed(0)
    lengths = torch.randint(job.lengths[0], job.lengths[1] + 1, (job.prompts,)).sort().values
    ids, ends = models.tokens(model, job.prompts, job.lengths[1]), 2 * model.config.vocab_size // job.answers[1]
    settings: dict[str, Any] = {"do_sample": True, "top_k": 0, "pad_token_id": 0, "num_return_sequences": job.samples}
    settings |= {"min_new_tokens": job.answers[0], "max_new_tokens": job.answers[1]}
    settings["eos_token_id"] = [*range(1, ends)] if job.answers[0] < job.answers[1] else model.config.vocab_size - 1
    if who == "generate_batch":
        config = type(model.generation_config)(**settings)
        prompts = [row[-length:] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
        answers = model.generate_batch(prompts, config).values()  # it draws all samples, and may return one a prompt
        return sum(len(each.generated_tokens) for each in answers) * job.prompts * job.samples // len(answers)
    rows, total = (job.prompts if who == "ours" else STOCK_ROWS // job.samples), 0
    for part, own in zip(ids.split(rows), lengths.split(rows), strict=True):
        seed, width = ({"seed": [*range(len(part))]} if who == "ours" else {}), int(own.max())
        mask = models.left_padded(part[:, -width:], width - own)["attention_mask"]
        total += int(model.generate(part[:, -width:], attention_mask=mask, **settings, **seed)[:, width:].bool().sum())
    return total


def _job(name: str, device: str, job: Job, who: str) -> Measure:
    model = models.build(name, torch.bfloat16 if device == "cuda" else torch.float32, device)
    warm_up = job._replace(prompts=min(job.prompts, 512) // 4, answers=(1, 16))
    _answer(bi_compile.wrap(model, compile=True) if who == "ours" else model, warm_up, who.removesuffix("_batch"))
    torch.cuda.empty_cache()

    def measure() -> list[Row]:
        start = time.perf_counter()
        row: Row = {f"{who}, tokens/s": _answer(model, job, who) / (time.perf_counter() - start)}
        return [row | ({f"{who}, peak, MB": torch.cuda.max_memory_allocated() / 1e6} if device == "cuda" else {})]

    return measure


def _rows(prepare: Callable[..., Any], cases: dict[str, tuple[Any, ...]], rivals: list[str]) -> list[dict[str, Any]]:
    """Each is compiled in a process of its own, beside the others, and then timed alone."""
    everyone = ["ours", *rivals]
    jobs = {(name, who): functools.partial(prepare, *case, who) for name, case in cases.items() for who in everyone}
    rows: dict[str, Row] = {name: {"workload": name} for name in cases}
    for (name, who), (row,) in in_turn(jobs, len(jobs)):
        print(f"timed: {name}, {who}: {row}", file=sys.stderr, flush=True)
        rows[name] |= row
    return [*rows.values()]


def _with_gains(rows: list[dict[str, Any]], rivals: list[str]) -> list[Row]:
    for row in rows:
        if "error" not in row:
            row["gain"] = row["ours, tokens/s"] / max(row[f"{who}, tokens/s"] for who in rivals)
    return rows


def tokens() -> list[Row]:
    """One model at a time, so that 80 GB are enough."""
    cases = ({f"{name}, batch {batch}": (name, batch) for batch in batches} for name, batches in DECODES.items())
    rows = [row for each in cases for row in _rows(_decode, each, ["stock"])]
    return [row if "error" in row else row | {"ratio": row["ours, µs"] / row["stock, µs"]} for row in rows]


def jobs() -> list[Row]:
    rivals, cases = ["generate", "generate_batch"], {name: ("qwen3-1.7b", "cuda", job) for name, job in JOBS.items()}
    tenfold = _rows(_job, {"5,120 prompts": ("qwen3-1.7b", "cuda", TENFOLD)}, [])
    return _with_gains(_rows(_job, cases, rivals), rivals) + tenfold


def on_cpu() -> list[Row]:
    cases = {"SmolLM2, 32 prompts of 10 to 200 tokens, answers of 8 to 64": ("smollm2", "cpu", CPU_JOB)}
    return _with_gains(_rows(_job, cases, ["generate"]), ["generate"])
