"""sentence-transformers on pretrained models: dense, sparse and reranking."""

import re


def test_a_text_has_one_vector_or_score(output_of):
    counts = {name: int(count) for name, count in re.findall(r"(?m)^(.*): +(\d+)", output_of("search.py"))}
    for kind in ("dense", "sparse", "rerank"):
        assert counts[f"{kind}, stock"] > 0
        assert counts[f"{kind}, wrapped"] == 0
    assert counts["dense, wrapped, two workers"] == 0
