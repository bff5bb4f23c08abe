"""`python -m benchmarks.tiles M N K`: the time of every bfloat16 tile on one product, for tuning the ladders."""

import argparse

import torch

from benchmarks.gemm import cold_weights, over
from benchmarks.timing import captured, microseconds
from bi_compile.kernels.matmul.gpu import describe, plan
from bi_compile.kernels.matmul.schedule import Tile, choose_tile, tiles
from bi_compile.kernels.runtime.chip import chip_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs=3, help="M, N and K; the last two are multiples of 8")
    M, N, K = parser.parse_args().sizes
    weights = cold_weights(N, K, torch.bfloat16)
    x, out, chip = torch.randn_like(weights[0, :1].expand(M, K)), weights.new_empty(M, N), chip_of(weights.device)

    def time(tile: Tile) -> float:
        step = over(weights, lambda weight: plan(out, x, weight, None, "ieee", tile, chip).run(x.device))
        return microseconds([captured(step)])[0] / len(weights)

    chosen = choose_tile(chip, describe(out, x, weights[0].T, chip), "ieee")
    for taken, tile in sorted((time(tile), tile) for tile in tiles(chip, 2)):
        print(f"{taken:9.1f} µs  {tile}{'  (chosen)' if tile == chosen else ''}")


if __name__ == "__main__":
    main()
