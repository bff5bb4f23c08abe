"""Vectors and scores that ignore the batch size, the order and the workers. Needs `pip install sentence-transformers`.

The optional arguments are a dense model, a masked language model or SPLADE model, and a reranker.
"""

import functools
import sys

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder

import bi_compile

NAMES = "sentence-transformers/all-MiniLM-L6-v2 distilbert/distilbert-base-uncased cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [f"Cat number {count} sat down. " * count for count in range(1, 9)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def changed(run, inputs: list, **workers) -> int:
    """`run` gets each input alone in this process, and then all of them, in reverse."""
    alone = run(inputs, batch_size=1, device=DEVICE, convert_to_tensor=True).to_dense().cpu()
    together = run(inputs[::-1], batch_size=8, convert_to_tensor=True, **workers).to_dense().cpu().flip(0)
    return int((alone != together).reshape(len(inputs), -1).any(1).sum())


if __name__ == "__main__":  # each worker imports this file
    names = [*sys.argv[1:], *NAMES.split()[len(sys.argv) - 1 :]]
    dense, sparse, ranker = SentenceTransformer(names[0]), SparseEncoder(names[1]), CrossEncoder(names[2])
    jobs = {
        "dense": (dense, functools.partial(dense.encode_query, truncate_dim=100, normalize_embeddings=True), TEXTS),
        "sparse": (sparse, sparse.encode_document, TEXTS),
        "rerank": (ranker, ranker.predict, [("Who sat down?", text) for text in TEXTS]),
    }
    for name, (model, run, inputs) in jobs.items():
        print(f"{name}, stock:   {changed(run, inputs)} of {len(inputs)} results change with the batch")
        bi_compile.wrap(model)
        print(f"{name}, wrapped: {changed(run, inputs)} of {len(inputs)}")
    print(f"dense, wrapped, two workers: {changed(*jobs['dense'][1:], device=[DEVICE] * 2, chunk_size=3)}")
