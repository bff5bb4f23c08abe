"""What each rank checks: `python -m torch.distributed.run --standalone --nproc-per-node N ranks.py CHECK ...`."""

import copy
import functools
import sys
import tempfile
import types
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import transformers
from support import DEVICE, assert_same_bits, changed, compiled, mixed, node_by_node
from tiny_models import TEXT, build, llama, padded, prompt, wrap
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import bi_compile
from bi_compile.kernels.reduce.op import exact_sum
from bi_compile.tensor_parallel import _PAIRED

PADDING = 21


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def prompts():
    return [prompt(30), prompt(30 - PADDING), prompt(17), prompt(30)]


def assert_invariant(model):
    rows = prompts()
    with torch.no_grad():
        together = model(**padded(rows)).logits[1:2, PADDING:]
        assert_same_bits(model(**padded(rows[1:2])).logits, together, "alone")


def backward(model, inputs):
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].roll(1, 1) * inputs["attention_mask"] == 0, -100)
    out = model(**inputs, labels=labels, use_cache=False)
    out.loss.backward()
    return out.logits.detach()


def assert_same_gradients(model, reference, tolerance=1e-4):
    for ours, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert (whole(ours.grad) - want.grad).norm() <= tolerance * want.grad.norm()


def sums(mesh):
    """Every size of message gives the exact sum, where the transport's own sum does not."""
    terms = mixed(mesh.size(), 12, 6001)
    mine, want = terms[mesh.get_rank()], exact_sum(terms, [0], False, "any")[0]

    def each_way(x):
        copied = x.clone()
        dist.all_reduce(copied)
        both = collectives.all_reduce_coalesced([x, x], "sum", mesh)
        return copied, *both, collectives.all_reduce(x, "avg", mesh), collectives.all_reduce(x, "max", mesh)

    for part in (slice(None), slice(5, 6)):
        exact = [want, want, want, exact_sum(terms, [0], True, "any")[0], terms.amax(0)]
        assert_same_bits(compiled(each_way, dynamic=False)(mine[part, 1:]), [x[part, 1:] for x in exact])
    odd = compiled(lambda x: collectives.all_reduce(x, "sum", mesh), dynamic=True)
    for rows in (11, 2):
        assert_same_bits(odd(mine[:rows]), want[:rows])
    scattered = compiled(lambda x: collectives.reduce_scatter_tensor(x, "sum", 0, mesh))(mine)
    assert_same_bits(scattered, want.chunk(mesh.size())[mesh.get_rank()])
    assert mesh.size() < 3 or changed(each_way(mine)[0], want) > 0
    assert bi_compile.explain(lambda x: collectives.all_reduce(x, "product", mesh), (mine,)).uncovered


def columns(mesh, dtype=torch.bfloat16):
    """With 4 ranks the two key heads do not divide, and the vocabulary never does."""
    model, inputs = llama(dtype, vocab_size=503), padded(prompts())
    single = wrap(copy.deepcopy(model))
    wrap(parallelize_module(model, mesh, bi_compile.tensor_parallel_plan(model, mesh)))
    assert model.model.layers[0].mlp.down_proj.weight.to_local().shape == (128 // mesh.size(), 320)
    with torch.no_grad():
        assert_same_bits(model(**inputs).logits, single(**inputs).logits)


def columns_in_training(mesh):
    """A graph may add a tensor's gradients in another order."""
    model = build("qwen3", **TEXT, num_key_value_heads=4, head_dim=32, tie_word_embeddings=True).train()
    inputs, single = padded(prompts()), wrap(copy.deepcopy(model))
    wrap(parallelize_module(model, mesh, bi_compile.tensor_parallel_plan(model, mesh)))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_bits(backward(model, inputs), backward(single, inputs))
    assert_same_gradients(model, single)
    settings = {"max_new_tokens": 3, "do_sample": True, "seed": 5}
    assert_same_bits(model.eval().generate(**inputs, **settings), single.eval().generate(**inputs, **settings))


def updates(mesh):
    """Steps with clipping end in the single device's weights. Neither the vocabulary nor the MLP divides evenly."""

    def trained(model, optimizer, dtype, is_in_mode, **settings):
        optimizer, norms = optimizer(wrap(model, compile=False).parameters(), 0.01, **settings), []
        for _ in range(2):
            with bi_compile.set_batch_invariant_mode(is_in_mode):
                with torch.autocast(DEVICE, torch.bfloat16, dtype == torch.bfloat16):
                    backward(model, inputs)
                norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
                optimizer.step()
                optimizer.zero_grad()
        return norms, [*get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)).values()]

    inputs, odd = padded(prompts()), {"vocab_size": 503, "intermediate_size": 333, "mlp_bias": True}
    qwen = functools.partial(build, "qwen3", **TEXT, num_key_value_heads=4, head_dim=32, tie_word_embeddings=True)
    for model, *how, settings in [
        (qwen(), torch.optim.AdamW, torch.float32, False, {"foreach": True}),
        (qwen(), torch.optim.AdamW, torch.bfloat16, True, {"fused": True}),
        (llama(**odd), torch.optim.SGD, torch.float32, True, {"foreach": True, "momentum": 0.9}),
    ]:
        want = trained(copy.deepcopy(model.train()), *how, **settings)
        parallelize_module(model, mesh, bi_compile.tensor_parallel_plan(model, mesh))
        for ours, single in zip(trained(model, *how, **settings), want, strict=True):
            assert_same_bits(ours, single, f"{how}")


def other_models(mesh):
    """Eagerly, since only the plan is checked."""
    sizes = TEXT | {"num_key_value_heads": 4, "head_dim": 32, "num_experts": 2, "num_experts_per_tok": 2}
    sparse = {"activation_sparsity_pattern": [0.95], "num_kv_shared_layers": 0, "vocab_size_per_layer_input": 500}
    for kind, changes in ({kind: {} for kind in _PAIRED} | {"gemma3n_text": sparse}).items():
        model, inputs = build(kind, **sizes | changes), padded([prompt(9)])
        want = backward(model, inputs)
        parallelize_module(model, mesh, bi_compile.tensor_parallel_plan(model, mesh))
        torch.testing.assert_close(backward(model, inputs), want, msg=kind)


def usual_plan(mesh):
    model, inputs = llama(num_key_value_heads=4, mlp_bias=True), padded(prompts())
    torch.nn.init.normal_(model.model.layers[0].mlp.down_proj.bias, std=0.02)
    reference = copy.deepcopy(model)
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {name: styles[style]() for name, style in model.config.base_model_tp_plan.items()}
    parallelize_module(model.model, mesh, plan)
    assert_invariant(wrap(model))
    real = inputs["attention_mask"] > 0
    torch.testing.assert_close(backward(model, inputs)[real], backward(reference, inputs)[real])
    assert_same_gradients(model, reference)


def hugging_face(mesh):
    reference = llama(num_key_value_heads=4)
    folder = [tempfile.mkdtemp()]
    dist.broadcast_object_list(folder)
    reference.save_pretrained(folder[0])
    dist.barrier()
    config = transformers.distributed.DistributedConfig(tp_size=mesh.size())
    model = transformers.AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=config)
    wrap(model if mesh.size() > 1 else model.to(DEVICE))  # on one rank, transformers leaves it on the CPU
    assert mesh.size() == 1 or isinstance(model.model.layers[0].mlp.up_proj.weight, DTensor)
    assert_invariant(model)
    inputs = padded(prompts())
    with torch.no_grad():
        inferred = model(**inputs).logits
    assert_same_bits(backward(model, inputs), inferred)
    backward(reference, inputs)
    assert_same_gradients(model, reference)


def sharded_operands(mesh):
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):  # Dynamo first runs stock attention, and a CPU's has no sharding rule
            return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    for dim, shape in enumerate([(4, 3), (1, 4)]):
        plain = [mixed(*shape, 9, 16).requires_grad_() for _ in range(3)]
        want = compiled(attend, dynamic=False)(*plain)
        want.square().sum().backward()
        sharded = [distribute_tensor(x.detach(), mesh, [Shard(dim)]).requires_grad_() for x in plain]
        got = compiled(attend, dynamic=False)(*sharded).full_tensor()
        got.square().sum().backward()
        assert_same_bits([got, *(whole(x.grad) for x in sharded)], [want, *(x.grad for x in plain)])
    if mesh.size() > 1:  # for so many rows, DTensor would rather move the weight and split the sum
        x, w = distribute_tensor(mixed(40000, 64), mesh, [Shard(1)]), distribute_tensor(mixed(8, 64), mesh, [Shard(0)])
        with pytest.raises(bi_compile.UncoveredOpError, match="redistributed"):
            compiled(lambda x, w: torch.nn.functional.linear(x, w))(x, w)
        assert not bi_compile.explain(torch.nn.functional.linear, (x, w)).ok


def data_parallel(mesh, shard):
    """Each rank has its own rows. Their logits are the single device's, and the gradients are the mean."""
    model = llama(num_hidden_layers=2, intermediate_size=700).train()
    single, batches = wrap(copy.deepcopy(model)), [padded(prompts()) for _ in range(mesh.size())]
    want = [backward(single, inputs) for inputs in batches][mesh.get_rank()]
    for parameter in single.parameters():
        parameter.grad /= mesh.size()
    model = shard(wrap(model))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert_same_bits(backward(model, batches[mesh.get_rank()]), want)
    assert_same_gradients(model, single)
    optimizer.step()
    assert changed(backward(model, batches[mesh.get_rank()]), want) > 0
    assert_invariant(model)


def ddp(mesh):
    data_parallel(mesh, lambda model: torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def fsdp(mesh):
    def shard(model):
        model.gradient_checkpointing_enable()
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
        return model

    data_parallel(mesh, shard)


def fsdp_before_wrap(mesh):
    """A float32 master copy computes as the sampler's bfloat16 copy does, with Gemma's arithmetic between layers."""
    model = build("gemma2", **TEXT, num_key_value_heads=2, head_dim=32, tie_word_embeddings=False)
    inputs = padded(prompts())
    sampler = copy.deepcopy(model)
    for parameter in sampler.parameters():
        parameter.data = parameter.data.bfloat16()
    for unit in (*model.model.layers, model.model, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False))
    with torch.no_grad():
        want = wrap(sampler)(**inputs).logits
    assert_same_bits(backward(wrap(model), inputs), want)


def centred(x):
    return x - x.sum(-1, keepdim=True)


class Centring(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: centred(x))


class AroundUnit(torch.nn.Module):
    def __init__(self, after):
        super().__init__()
        self.unit, self.after = torch.nn.Linear(300, 300, device=DEVICE), after

    def forward(self, x):
        return self.after(self.unit(x))


def between_units(mesh):
    """What runs around a unit has the bits of the mode on one device, and so have its gradients."""

    def run(after, hook=None, sharded=True, **arguments):
        torch.manual_seed(0)
        model, x = AroundUnit(after), mixed(9, 300).requires_grad_()
        if sharded:
            fully_shard(model.unit, mesh=mesh)
            wrap(fully_shard(model, mesh=mesh), **arguments)
        if hook:
            model.unit.register_forward_hook(lambda module, inputs, out: hook(out))
        with bi_compile.set_batch_invariant_mode(not sharded):
            out = model(x)
            out.backward(out.detach())
        return out, x.grad

    endings = {
        "a factory": lambda x: x * torch.logspace(-1, 1, 300, device=DEVICE),
        "a function": Centring.apply,
        "a tensor's hook": lambda x: x.register_hook(centred) and x * 2,
        "a checkpoint": lambda x: checkpoint(lambda x: centred(x).sin(), x, use_reentrant=False),
        "a reentrant checkpoint": lambda x: checkpoint(lambda x: centred(x).sin(), x, use_reentrant=True),
    }
    for compile in (True, False):
        for name, after in endings.items():
            assert_same_bits(run(after, compile=compile), run(after, sharded=False), name)
        assert_same_bits(run(torch.neg, centred, compile=compile), run(torch.neg, centred, sharded=False), "a hook")
    want = run(centred, sharded=False)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: centred(out) if isinstance(module, torch.nn.Linear) else None
    ):
        assert_same_bits(run(torch.clone), want, "in a global hook")
    with pytest.warns(bi_compile.InvarianceWarning, match="another backend"):
        run(torch.compile(centred, backend="eager"))
    with pytest.raises(bi_compile.UncoveredOpError, match="_fft_r2c"):
        run(lambda x: torch.fft.rfft(x).real)

    model, x = AroundUnit(centred), mixed(9, 300)
    want = compiled(centred)(x)
    model.unit.centre, model.forward = (
        types.MethodType(lambda _, x: centred(x), model.unit),
        lambda x: model.unit.centre(x),
    )
    register_fsdp_forward_method(fully_shard(model.unit, mesh=mesh), "centre")
    assert_same_bits(wrap(model)(x), want, "in another method of a unit")


if __name__ == "__main__":
    warnings.simplefilter("error", bi_compile.InvarianceWarning)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    devices = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for name in sys.argv[1:]:
        with pytest.MonkeyPatch.context() as patch:
            if name.endswith(":quick"):
                patch.setattr("bi_compile.backend.compile_graph", lambda graph, inputs, *_: node_by_node(graph, inputs))
            torch.compiler.reset()
            torch.manual_seed(0)
            globals()[name.removesuffix(":quick")](devices)
        print(f"passed {name}\n", end="", flush=True)
    dist.destroy_process_group()
