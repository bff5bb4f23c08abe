"""`sample`: its mapping, its filters, and the GPU's kernels against the definition."""

import itertools
import math

import numpy as np
import pytest
import torch
import transformers
from support import DEVICE, compiled, dtypes, mixed, slow

from bi_compile import sample
from bi_compile.kernels.sampling import op as sampling
from bi_compile.sampling import settings_for

NAMES = ("temperature", "top_k", "top_p", "min_p")


def every_setting(*choices):
    rows = list(itertools.product(*choices))
    settings = dict(zip(NAMES, map(list, zip(*rows, strict=True)), strict=True))
    return settings | {"seed": [2**64 - 1 - 3**row % 2**64 for row in range(len(rows))], "position": range(len(rows))}


def test_the_generator_is_philox():
    """Random123's known answer for a key and a counter of zeros begins with these two words."""
    zero = torch.zeros(1, dtype=torch.long)
    assert sampling.uniform(zero, zero).item() == (0x6627E8D5_E169C58D >> 11) / 2**53


@dtypes()
def test_a_greedy_batch_gets_the_tokens_and_cuts_of_the_definition(dtype):
    logits = mixed(6, 300, dtype=dtype, device="cpu").round()
    logits[0], logits[1], logits[2], logits[3] = torch.nan, -torch.inf, -0.0, logits[3].clamp(max=-1)
    logits[1, 0], logits[2, 9], logits[4, :7], logits[5, 8::50] = torch.nan, 0.0, torch.nan, torch.inf
    settings = settings_for(logits, seed=range(6), temperature=0.0, top_k=9, top_p=0.3, min_p=1.0)
    assert torch.equal(
        *(torch.stack(x) for x in (sampling.draw(logits, *settings), sampling.draw_by_sorting(logits, settings)))
    )


def test_the_mapping_is_pinned():
    logits = (torch.arange(50_000) * 7919 % 1009 / 100).expand(4, -1).to(DEVICE)
    keys = {"seed": [0, 1, 2**40, 2**64 - 1], "position": [0, 7, 2**33, 100]}
    assert sample(logits, **keys).tolist() == [19951, 24032, 16738, 41701]
    assert sample(logits, **keys, temperature=0.7, top_k=500, top_p=0.9, min_p=0.05).tolist() == [
        19969,
        24005,
        16698,
        41679,
    ]


def test_a_token_is_where_the_uniform_number_falls_in_the_softmax():
    logits, places = mixed(500, 300).cpu(), torch.arange(500)
    expected = ((logits.double() / 0.6).softmax(1).cumsum(1) <= sampling.uniform(places * 5, places)[:, None]).sum(1)
    assert sample(logits.to(DEVICE), seed=places * 5, position=places, temperature=0.6).tolist() == expected.tolist()


def test_the_filters_are_those_of_transformers():
    logits, warped = mixed(40, 700), transformers.LogitsProcessorList()
    settings = {"temperature": 1.3, "top_k": 90, "top_p": 0.95, "min_p": 0.03}
    for kind, value in zip(("Temperature", "TopK", "TopP", "MinP"), settings.values(), strict=True):
        warped.append(getattr(transformers, f"{kind}LogitsWarper")(value))
    scores = sampling.filtered(logits, settings_for(logits, **settings))
    torch.testing.assert_close(scores, warped(None, logits))
    keys = {"seed": 5, "position": torch.arange(40)}
    assert torch.equal(sample(scores, **keys), sample(logits, **keys, **settings))


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_p": 0.55}, {"top_k": 4, "top_p": 0.7}])
def test_ties_go_to_the_lower_index(settings):
    logits = torch.tensor([-50, 0.0, -0.0, 0, 0, 0], device=DEVICE).expand(200, -1)
    assert set(sample(logits, seed=1, position=torch.arange(200), **settings).tolist()) == {1, 2, 3}


def odd_rows(size):
    logits = mixed(5, size)
    logits[0], logits[1], logits[2, 1:-1], logits[3, 4:6] = math.nan, -math.inf, math.nan, math.inf
    logits[4] = torch.finfo(torch.float32).min
    logits[2, 0], logits[4, 6] = -math.inf, torch.finfo(torch.float32).max
    return logits


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.9}, {"min_p": 1.0}, {"temperature": 1e-40}])
def test_rows_that_are_not_finite(settings):
    tokens = sample(odd_rows(90), seed=3, position=0, **settings).tolist()
    assert tokens in ([0, 0, 89, 4, 6], [0, 0, 89, 5, 6])


def assert_kernels_follow_the_definition(logits, settings):
    from bi_compile.kernels.sampling.gpu import plan

    got = logits.new_empty(2, len(logits), dtype=torch.long)
    launches = plan(*got, logits, sampling.Settings(*(each.to(logits.device) for each in settings)))
    for launch in launches:
        launch.run(logits.device)
    assert got.tolist() == [each.tolist() for each in sampling.draw_by_sorting(logits.cpu(), settings)]
    return got[1], launches[-1].arguments[3]


def top_p_brackets(logits, top_p):
    """For each row, whether the cut is below, inside or above its bracket (-1, 0, 1), and how many tokens are in it."""
    from bi_compile.kernels.sampling.triton_kernels import GATHERED, HIGH, LOW

    settings = settings_for(logits.cpu(), seed=range(len(logits)), top_p=top_p, min_p=[0, 0.3] * (len(logits) // 2))
    cuts, notes = assert_kernels_follow_the_definition(logits, settings)
    low, high, count = (notes[:, place.value] for place in (LOW, HIGH, GATHERED))
    return ((cuts > high).int() - (cuts < low).int()).tolist(), count.tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_top_p_gathers_few_tokens_of_a_flat_or_a_peaked_row(triton_device):
    logits = torch.randn(4, 30_000) * torch.tensor([[1], [0.3], [4], [1]])
    logits[3] = (logits[3] + 20).bfloat16()
    sides, counts = top_p_brackets(logits.to(triton_device), 0.9)
    assert sides == [0] * 4 and max(counts) < 4000


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_wrong_estimate_for_top_p_changes_no_token(triton_device, monkeypatch):
    monkeypatch.setattr("bi_compile.kernels.sampling.gpu.DEVIATIONS", 0.0)
    monkeypatch.setattr("bi_compile.kernels.sampling.gpu.CANDIDATES_IN_A_SHARE", 8)  # so that several programs see it
    sides, _ = top_p_brackets(torch.randn(8, 2100).to(triton_device), 0.7)
    assert {-1, 1} <= set(sides)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("programs", "registers"), [(1, 256), (3, 64)])
def test_programs_share_the_candidates_of_top_p(triton_device, monkeypatch, programs, registers):
    """The rows leave few survivors, many, and more than there is room for. The last has too few candidates to sift."""
    from bi_compile.kernels.sampling.triton_kernels import ARRIVED, GATHERED, LEFT

    monkeypatch.setattr("bi_compile.kernels.sampling.gpu.CANDIDATES_IN_A_SHARE", 64)
    monkeypatch.setattr("bi_compile.kernels.sampling.gpu.MOST_PROGRAMS_FOR_A_ROW", programs)
    monkeypatch.setattr("bi_compile.kernels.sampling.gpu.CANDIDATES_IN_REGISTERS", registers)
    flat = torch.randn(2000) * 0.3 + 90
    logits = torch.stack([flat, flat.mul(16).round() / 16, flat.round(), -torch.arange(2000.0)]).repeat(2, 1)
    settings = settings_for(logits, seed=range(8), top_p=0.6, min_p=[0] * 4 + [0.35] * 4)
    notes = assert_kernels_follow_the_definition(logits.to(triton_device), settings)[1]
    gathered, left, arrived = (notes[:4, place.value].tolist() for place in (GATHERED, LEFT, ARRIVED))
    assert min(gathered[:3]) > 64 * programs and arrived == [programs * (programs > 1)] * 3 + [0]
    assert 0 == left[3] < left[0] <= 32 and 64 < left[1] <= 256 < left[2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_top_k_cuts_through_equal_scores(triton_device):
    logits = torch.stack([torch.zeros(700), torch.randint(-2, 1, (700,)).float(), torch.full((700,), -math.inf)])
    logits[0, ::2], logits[2, 300:303] = -0.0, 1
    for top_p in (1.0, 0.6):
        settings = settings_for(logits, seed=range(3), top_k=9, top_p=top_p)
        assert_kernels_follow_the_definition(logits.to(triton_device), settings)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("size", [700, slow(140_000)])  # in the second, a slice of a group is several runs
def test_top_p_cuts_through_equal_scores(triton_device, size):
    logits = torch.stack([torch.zeros(size), torch.randint(3, (size,)).float()])
    assert top_p_brackets(logits.to(triton_device), 0.6)[0] == [0, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("size", [slow(1), 7, slow(1500)])  # the last has more candidates than registers
def test_the_kernels_follow_the_definition(triton_device, size):
    settings = every_setting([0.0, 0.8], [0, 5, 100, 1400], [1.0, 0.3, 0.99], [0.0, 0.02])
    logits = mixed(size, len(settings["seed"]), dtype=torch.bfloat16, device=triton_device).T
    assert_kernels_follow_the_definition(logits, settings_for(logits.cpu(), **settings))
    logits = odd_rows(max(size, 7))[:, :size].to(triton_device)
    for given in ({}, {"top_k": 3}, {"top_p": 0.9}):
        assert_kernels_follow_the_definition(logits, settings_for(logits.cpu(), **given))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_bracket_for_top_p_holds_for_any_spread(triton_device):
    shapes = torch.stack([mixed(2500), torch.zeros(2500, device=DEVICE), -torch.arange(2500.0, device=DEVICE)])
    logits = torch.cat([shapes * 0.01, shapes * 30, shapes + 2**28]).to(triton_device)
    for top_p in (0.0, 0.9, 1 - 2**-24):
        assert_kernels_follow_the_definition(logits, settings_for(logits.cpu(), seed=range(9), top_p=top_p))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_settings_that_could_not_be_checked_stay_in_bounds(triton_device):
    logits, wild = mixed(4, 50, device=triton_device), torch.tensor([math.nan, -3, math.inf, 7])
    for name in ("temperature", "top_p", "min_p"):
        settings = settings_for(logits.cpu())._replace(**{name: wild}, top_k=torch.tensor([-1, 2**40, 0, 9]))
        assert_kernels_follow_the_definition(logits, settings)
        assert set(sampling.draw_by_sorting(logits.cpu(), settings)[0].tolist()) <= set(range(50))


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float32)
@pytest.mark.parametrize("size", [50257, 128256, 262144])
def test_a_gpu_draws_the_tokens_of_a_cpu(dtype, size):
    settings = every_setting([0.0, 0.3, 1.5], [0, 50, 700, 40_000], [1.0, 0.5, 0.95], [0.0, 0.02])
    logits = mixed(len(settings["seed"]), size, dtype=dtype)
    logits[::5] = 0
    assert_kernels_follow_the_definition(logits, settings_for(logits.cpu(), **settings))


def test_numbers_may_change_in_a_compiled_function():
    def step(logits, seed, position, top_p):
        return sample(logits * 2, seed=seed, position=position, top_p=top_p, top_k=[3, 0, 50])

    logits, run = mixed(3, 500), compiled(step)
    for keys in ((1, 0, 0.9), (2, 5, 0.5), (2**64 - 5, 6, 0.7), (torch.tensor(4), 9, 1.0)):
        assert torch.equal(run(logits, *keys), step(logits, *keys))


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_settings():
    logits, position, graph = mixed(8, 5000), torch.arange(8, device="cuda"), torch.cuda.CUDAGraph()
    top_k = position * 20
    sample(logits, seed=1, position=position, top_k=top_k, top_p=0.9)
    with torch.cuda.graph(graph):
        tokens = sample(logits, seed=1, position=position, top_k=top_k, top_p=0.9)
    position += 3
    top_k.copy_(top_k.flip(0))
    graph.replay()
    assert torch.equal(tokens, sample(logits, seed=1, position=position, top_k=top_k, top_p=0.9))


def test_equal_settings_may_be_spelled_in_any_way():
    logits = mixed(2, 5000).requires_grad_()
    want = sample(logits, seed=7, position=1, top_p=0.9).tolist()
    for spell in (np.array, torch.tensor, lambda x: [x, x], lambda x: np.array([x, x]), lambda x: [*np.array([x, x])]):
        assert sample(logits, seed=spell(7), position=spell(1), top_p=spell(0.9)).tolist() == want
    assert sample(logits[:0], seed=[], position=0).shape == (0,)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *((name, -1, ValueError) for name in (*NAMES, "seed", "position")),
        ("temperature", math.inf, ValueError),
        ("top_p", math.nan, ValueError),
        ("min_p", [0.1, 1.5], ValueError),
        ("top_p", torch.tensor([0.1, 1.5]), ValueError),
        ("top_p", torch.tensor([1, 2], dtype=torch.uint8), ValueError),
        ("position", torch.tensor([0, 2**63], dtype=torch.uint64), ValueError),
        ("temperature", 10**39, ValueError),
        ("seed", 2**64, ValueError),
        ("seed", [1, 2, 3], ValueError),
        ("top_k", 0.9, TypeError),
        ("seed", None, TypeError),
        ("position", torch.ones(2), TypeError),
    ],
)
def test_a_wrong_setting_is_named(name, value, error):
    with pytest.raises(error, match=name):
        sample(mixed(2, 9), **{"seed": 0, "position": 0, name: value})


@pytest.mark.parametrize("logits", [torch.zeros(5), torch.zeros(2, 0), torch.zeros(2, 3, dtype=torch.long), [[1.0]]])
def test_wrong_logits_are_named(logits):
    with pytest.raises((TypeError, ValueError), match="logits must be"):
        sample(logits, seed=0, position=0)


def test_logits_of_another_library_are_told_what_they_are():
    with pytest.raises(TypeError, match=r"torch\.Tensor, not a numpy\.ndarray"):
        sample(torch.zeros(2, 3).numpy(), seed=0, position=0)


def test_whole_numbers_and_unsigned_tensors_mean_what_they_say():
    logits, seeds = mixed(2, 900), [7, 2**64 - 1]
    want = sample(logits, seed=seeds, position=0, temperature=1e30).tolist()
    for temperature in (10**30, [10**30] * 2):
        got = sample(logits, seed=torch.tensor(seeds, dtype=torch.uint64), position=0, temperature=temperature)
        assert got.tolist() == want
