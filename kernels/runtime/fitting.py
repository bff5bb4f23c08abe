"""Keeps every launch within the chip. Only the compiler knows what a kernel needs, so each is compiled and asked."""

from collections.abc import Iterable

from bi_compile.kernels.runtime.building import build_together
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.launch import Launch, collected

LARGEST_GRID = (2**31 - 1, 65_535, 65_535)
TENSOR_MEMORY = 512  # columns, on the chips that have it


def first_to_fit(plans: Iterable[list[Launch]], chip: Chip) -> list[Launch]:
    """`plans` give the same bits, and the quickest comes first. The launches that are returned are compiled."""
    for plan in plans:
        if collected.get(None) is not None:  # other threads will compile it
            return plan
        if len(plan) > 1:
            build_together(launch.compile for launch in plan if _has_room_for_grid(launch))
        launches = []
        for launch in plan:
            if (found := fitted(launch, chip)) is None:
                break
            launches.append(found)
        else:
            return launches
    raise RuntimeError(
        f"bi_compile has no schedule for this call that fits a GPU of compute capability {chip.capability} with "
        f"{chip.shared_memory} bytes of shared memory, and gives the bits of the other schedules there."
    )


def fitted(launch: Launch, chip: Chip) -> Launch | None:
    """With as many of its pipeline stages as the chip holds. They only fetch operands early, and change no bit."""
    if not _has_room_for_grid(launch):
        return None
    while True:
        compiled = launch.compile()
        needs, stages = compiled.metadata, launch.options.get("num_stages", 1)
        if needs.shared <= chip.shared_memory and (needs.tmem_size or 0) <= TENSOR_MEMORY:
            return launch._replace(compiled=compiled)
        if stages <= 1:
            return None
        launch = launch._replace(options=launch.options | {"num_stages": stages - 1})


def _has_room_for_grid(launch: Launch) -> bool:
    return all(size <= most for size, most in zip(launch.grid, LARGEST_GRID, strict=False))
