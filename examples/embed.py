"""Sentence embeddings that do not depend on the batch size. Needs `pip install sentence-transformers`."""

import sys

import numpy as np
from sentence_transformers import SentenceTransformer

import bi_compile

TEXTS = ["A cat. " * count for count in range(1, 17)]
model = SentenceTransformer(sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2")


def changed() -> int:
    alone, together = (model.encode(TEXTS, batch_size=size) for size in (1, 16))
    return int(np.any(alone != together, axis=1).sum())


print(f"stock:   {changed()} of {len(TEXTS)} embeddings change with the batch size")
bi_compile.wrap(model)
print(f"wrapped: {changed()} of {len(TEXTS)}")
