"""The operands of paged attention, and what a dense function gives for them."""

import itertools

import torch
from attention_cases import causal

from bi_compile.kernels.attention.paged_op import write_pages


def packed(samples, counts, page, write=write_pages):
    """The last `counts` queries of each sample and three of padding, over shuffled pages that otherwise hold NaN."""
    (_, k, v), lengths = samples[0], [q.shape[2] for q, _, _ in samples]
    width = -(-max(lengths) // page)
    table = torch.randperm((len(samples) + 1) * width, device=k.device).view(-1, width)
    pages = [x.new_full((table.numel(), page, x.shape[1], x.shape[3]), torch.nan) for x in (k, v)]
    for row, (_, k, v) in zip(table, samples, strict=False):
        places = torch.arange(k.shape[2], device=k.device)
        write(*pages, k[0].transpose(0, 1), v[0].transpose(0, 1), row[places // page] * page + places % page)
    queries = [q[0, :, q.shape[2] - count :].transpose(0, 1) for (q, _, _), count in zip(samples, counts, strict=True)]
    starts, lengths = (table.new_tensor(x) for x in ([0, *itertools.accumulate([*counts, 3])], [*lengths, 0]))
    return torch.cat([*queries, queries[0].new_ones(3, *queries[0].shape[1:])]), *pages, table, starts, lengths


def expected(dense, samples, counts, window):
    whole = [dense(*each, causal(each[0].shape[2], each[0].device, window))[0] for each in samples]
    parts = [x[len(x) - count :] for x, count in zip(whole, counts, strict=True)]
    return torch.cat([*parts, parts[0].new_zeros(3, *parts[0].shape[1:])])
