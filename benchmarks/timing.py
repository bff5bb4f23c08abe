"""GPU time under CUDA graphs."""

import statistics
from collections.abc import Callable, Sequence

import torch

Step = Callable[[], object]


def captured(step: Step) -> Step:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        step()
        stream.synchronize()
        graph.capture_begin()
        try:
            step()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def microseconds(steps: Sequence[Step], rounds: int = 15) -> list[float]:
    """The median time of each step. They take turns, so that a drifting clock slows all alike."""
    events = [[_timed(step) for step in steps] for _ in range(rounds + 1)]
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in column[1:]) * 1e3
        for column in zip(*events, strict=True)
    ]


def _timed(step: Step) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    step()
    end.record()
    return start, end
