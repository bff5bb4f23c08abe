"""What sentence-transformers does around a model: pools of workers, similarities and quantized vectors."""

import contextlib
import pickle
import queue
import threading
import types

import pytest
import torch
import transformers
from support import DEVICE, assert_same_bits, changed, mixed, slow
from tiny_models import TEXT, TEXTS, build, said, tokenizer, wrap

from bi_compile import unwrap

library = pytest.importorskip("sentence_transformers")
KINDS = {
    "SentenceTransformer": ("encode", TEXTS * 3, {"truncate_dim": 101, "normalize_embeddings": True}),
    "SparseEncoder": ("encode", TEXTS * 3, {}),
    "CrossEncoder": (
        "predict",
        [("5 6", text) for text in TEXTS * 3],
        {"activation_fn": torch.sigmoid, "apply_softmax": True},
    ),
}


@pytest.fixture
def load(tmp_path):
    build("bert", auto=transformers.AutoModelForMaskedLM, **TEXT, initializer_range=0.2).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    labels = {"CrossEncoder": {"num_labels": 20}}
    return lambda kind="SentenceTransformer": getattr(library, kind)(str(tmp_path), **labels.get(kind, {}))


class Inbox(queue.Queue):
    def get(self, *args, **kwargs):
        if (item := super().get(*args, **kwargs)) is None:
            raise SystemExit
        return item


class Worker(threading.Thread):
    """It gets a pickle of the model as a process does, and saves the seconds that one takes to import."""

    exitcode = None

    def __init__(self, target, args, daemon):
        def work(model=pickle.loads(pickle.dumps(args[1]))):  # noqa: B008
            with contextlib.suppress(SystemExit):
                target(args[0], model, *args[2:])

        super().__init__(target=work, daemon=daemon)


@contextlib.contextmanager
def pool_of(model, in_threads=True):
    with pytest.MonkeyPatch.context() as patch:
        if in_threads:
            context = types.SimpleNamespace(Queue=Inbox, Process=Worker)
            patch.setattr("torch.multiprocessing.get_context", lambda _: context)
        pool = model.start_multi_process_pool([DEVICE])
    try:
        yield pool
    finally:
        pool["input"].put(None) if in_threads else model.stop_multi_process_pool(pool)


@pytest.mark.parametrize("in_threads", [True, slow(False)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_worker_gives_the_bits_of_a_plain_call(load, kind, in_threads):
    model, (method, inputs, settings) = wrap(load(kind), compile=False), KINDS[kind]

    def run(**others):
        return getattr(model, method)(inputs, convert_to_tensor=True, **settings, **others).to_dense().cpu()

    with said() as messages:
        alone = run(batch_size=1)
        with pool_of(model, in_threads) as pool:
            assert_same_bits(run(pool=pool, chunk_size=4), alone)
    assert not messages


def test_a_pool_from_before_wrap_gets_a_warning(load):
    with pool_of(model := load()) as pool, said("pool was not started by a wrapped") as messages:
        wrap(model, compile=False).encode_query(TEXTS, pool=pool)
    assert len(messages) == 1


@pytest.mark.parametrize("name", ["cosine", "dot", "euclidean"])
def test_a_similarity_does_not_depend_on_the_other_vectors(load, name):
    model, queries, documents = load(), mixed(40, 128), mixed(70, 128)
    model.similarity_fn_name = name

    def both():
        return model.similarity(queries[:1], documents[:9]), model.similarity(queries, documents)[:1, :9]

    stock = both()
    assert changed(*stock) > 0 or (name, DEVICE) == ("euclidean", "cuda")
    with said() as messages:
        wrap(model, compile=False)
        assert_same_bits(*(ours := both()))
    assert not messages
    torch.testing.assert_close(ours[0], stock[0], atol=1e-4, rtol=1e-4)
    unwrap(model)
    assert_same_bits(both(), stock)


@pytest.mark.parametrize(("precision", "mixes"), [("int8", True), ("uint8", True), ("binary", False)])
def test_a_precision_that_mixes_texts_gets_a_warning(load, precision, mixes):
    model = wrap(load(), compile=False)
    with said("takes its ranges from all texts") as messages:
        few, more = (model.encode_document(texts, precision=precision)[0] for texts in (TEXTS[:2], TEXTS))
    assert (few != more).any() == mixes == bool(messages)


def test_a_backend_outside_pytorch_gets_a_warning(load):
    model = wrap(load(), compile=False)
    model.backend = "onnx"
    with said("computes outside PyTorch") as messages:
        model.encode(TEXTS)
    assert len(messages) == 1
