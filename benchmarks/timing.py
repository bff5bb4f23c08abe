"""GPU time under CUDA graphs, and wall time without them."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Step = Callable[[], object]
Row = dict[str, str | float]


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

    def replay(owner: Step = step) -> None:
        """A graph does not keep the tensors that it reads alive. Their step does."""
        graph.replay()

    return replay


def microseconds(steps: Sequence[Step], rounds: int = 15) -> list[float]:
    """The median time of each step. They take turns, so that a drifting clock slows all alike."""
    events = [[_timed(step) for step in steps] for _ in range(rounds + 1)]
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in column[1:]) * 1e3
        for column in zip(*events, strict=True)
    ]


def rest() -> None:
    """A large product lowers the GPU's clock for a while, which would count against whatever is timed next."""
    time.sleep(0.3)


def _timed(step: Step) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    step()
    end.record()
    return start, end


def wall_microseconds(steps: Sequence[Step], rounds: int = 9) -> list[float]:
    """As `microseconds`. A turn repeats its step for about 20 ms, and waits for the GPU only at its end."""

    def turn(step: Step, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = max(1, int(0.02 / min(turn(step, 1) for step in [*steps] * 2)))
    turns = [[turn(step, repeats) for step in steps] for _ in range(rounds)]
    return [statistics.median(column) * 1e6 for column in zip(*turns, strict=True)]


def copy_bandwidth() -> float:
    """Bytes read and written in a microsecond."""
    source = torch.randint(255, (2**30,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / microseconds([lambda: target.copy_(source)])[0]
