"""`bi-compile check --save` and `--against`, on tiny saved models."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import TEXTS, tokenizer
from transformers.models.llama import modeling_llama
from typer.testing import CliRunner

from bi_compile import is_batch_invariant_mode_enabled
from bi_compile.command import digests, loading, noise
from bi_compile.command.app import app

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = SIZES | {"vocab_size": 500}


def check(*arguments, device="cpu"):
    return CliRunner().invoke(app, ["check", *map(str, arguments), "--device", device], catch_exceptions=False)


def report(*arguments, **where):
    result = check(*arguments, "--json", **where)
    found = json.loads(result.stdout)
    assert result.exit_code == (0 if found["ok"] else 1)
    return found


def assert_wrong_call(words, *arguments, loads=False):
    result = check(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr.splitlines()[-1] and ("Loading" in result.stderr) == loads


def configured(folder, kind, **config):
    transformers.AutoConfig.for_model(kind, **config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "prompts.txt").write_text("\n".join(TEXTS))
    assert check(folder, "--save", folder / "digests.json", "--prompts", folder / "prompts.txt").exit_code == 0
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def file(folder):
    return folder / "digests.json"


@pytest.fixture
def after_loading(monkeypatch):
    """Takes a function that changes the loaded model."""

    def install(change, load=loading.load_model):
        def changed(*args, **kwargs):
            change(model := load(*args, **kwargs))
            return model

        monkeypatch.setattr(loading, "load_model", changed)

    return install


def edit_weights(folder, edit):
    edit(weights := safetensors.torch.load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def nudged(x):
    return x * (1 + 2**-20)


def test_a_copy_is_the_same_without_its_prompts_and_tokenizer(folder, file, recwarn, only_dynamo):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    result = check(folder, "--against", file, "--no-compile")
    assert result.exit_code == 0 and result.stdout.endswith(f"The same as {file}.\n")
    assert not [each for each in recwarn if each.category.__name__ == "InvarianceWarning"]
    assert not torch._dynamo.utils.counters["stats"]["unique_graphs"]
    content = json.loads(file.read_text())
    assert (content["format"], content["version"], content["fingerprint"]["device"]) == ("bi-compile digests", 1, None)
    assert [each["tokens"]["input_ids"] for each in content["samples"][:3]] == tokenizer()(TEXTS)["input_ids"]


def test_a_changed_weight_is_named_and_the_file_is_kept(folder, file):
    layer, before = "model.layers.1.mlp.up_proj", file.read_bytes()
    edit_weights(folder, lambda weights: weights[f"{layer}.weight"][0, 0].add_(2**-10))
    result = check(folder, "--against", file, "--save", file)
    assert result.exit_code == 1 and f"differs is {layer}. Its weights differ: {layer}.weight." in result.stdout
    assert file.read_bytes() == before
    assert not report(folder, "--against", file, "--save", folder / "new.json")["ok"]
    assert report(folder, "--against", folder / "new.json", "--save", folder / "new.json")["saved"]


def test_a_changed_buffer_is_named(folder, file):
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 10_001.0})
    wanted = {"layer": "model.rotary_emb", "cause": "buffer", "tensor": "model.rotary_emb.inv_freq"}
    assert report(folder, "--against", file)["first_difference"] == wanted


@pytest.mark.parametrize("layer", ["model.layers.1.mlp.act_fn", "model.layers.0.self_attn", "model.layers.1", ""])
def test_changed_arithmetic_is_blamed_on_exactly_its_layer(layer, folder, file, after_loading, monkeypatch):
    def change(model):
        module = model.get_submodule(layer)
        if inner := {"model.layers.0.self_attn": "o_proj", "model.layers.1": "mlp", "": "lm_head"}.get(layer):
            getattr(module, inner).register_forward_pre_hook(lambda _, args: nudged(args[0]))  # between its parts
        else:
            module.register_forward_hook(lambda *call: nudged(call[-1]))

    after_loading(change)
    monkeypatch.setattr("bi_compile.checking.fingerprints.ARITHMETIC", 99)
    found = report(folder, "--against", file)
    assert found["first_difference"] == {"layer": layer, "cause": "arithmetic", "tensor": None}
    assert [*found["changes"]] == ["model", "arithmetic"] and found["changes"]["arithmetic"]["here"] == 99


@pytest.mark.parametrize("last", [torch.nn.Identity(), torch.nn.ReLU()])
def test_the_outputs_decide_when_layers_have_other_names(last, folder, file, after_loading):
    after_loading(lambda model: setattr(model.model, "norm", torch.nn.Sequential(model.model.norm, last)))
    found = report(folder, "--against", file)
    assert found["notes"] == ["Layers that ran only here: model.norm.0 and 1 more."]
    wanted = {"layer": "model.norm", "cause": "arithmetic", "tensor": None}
    assert found["first_difference"] == (wanted if isinstance(last, torch.nn.ReLU) else None)


def test_a_model_is_loaded_in_the_mode(folder, monkeypatch):
    def note(*args, stock=modeling_llama.LlamaRotaryEmbedding.compute_default_rope_parameters, **kwargs):
        modes.append(is_batch_invariant_mode_enabled())
        return stock(*args, **kwargs)

    modes = []
    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "compute_default_rope_parameters", staticmethod(note))
    loading.load_model(str(folder), torch.device("cpu"), "auto", None, False, portable=True)
    assert modes and all(modes)


def test_a_weight_that_the_checkpoint_lacks_is_not_drawn(folder, file):
    edit_weights(folder, lambda weights: weights.pop("lm_head.weight"))
    for seed, flag in enumerate(("--save", "--against")):
        torch.manual_seed(seed)
        assert report(folder, flag, file)["ok"]


def test_random_weights_and_images_ignore_pytorchs_draws(tmp_path, monkeypatch):
    arguments = configured(tmp_path, "vit", **SIZES, image_size=32), "--random-weights"
    file = tmp_path / "digests.json"
    assert report(*arguments, "--save", file)["ok"]
    monkeypatch.setattr(torch, "manual_seed", lambda _, stock=torch.manual_seed: stock(5))
    assert report(*arguments, "--against", file)["notes"] == []
    assert_wrong_call("with --random-weights --layers 2", *arguments, "--layers", 1, "--against", file)
    configured(tmp_path, "vit", **SIZES, image_size=48)
    assert_wrong_call("inputs are pixel_values [3, 32, 32], but", *arguments, "--against", file, loads=True)


def test_the_noise_is_that_of_version_1():
    assert noise.noise("", [4], 128).tolist() == [127, -100, 43, -92]  # SHAKE128's first bytes for an empty message


def test_a_digest_tells_zeros_apart_but_not_nans_or_layouts():
    x = torch.tensor([[0.0, float("nan")], [1.0, 2.0]])
    other_nan, other_zero = x.clone(), x.clone()
    other_nan.view(torch.int32)[0, 1], other_zero[0, 0] = -5, -0.0
    assert digests.digest([x]) == digests.digest([other_nan]) == digests.digest([x.T.contiguous().T])
    assert digests.digest([x]) != digests.digest([other_zero]) and other_nan.view(torch.int32)[0, 1] == -5


def test_a_refused_model_saves_nothing(folder, file, after_loading):
    after_loading(lambda model: model.lm_head.register_forward_hook(lambda *call: call[-1].sinh()))
    result = check(folder, "--save", folder / "new.json")
    assert result.exit_code == 1 and "aten.sinh has no portable form" in result.stdout
    assert result.stdout.endswith("Refused.\n") and not (folder / "new.json").exists()


def test_results_that_are_all_nan_show_nothing(folder, file):
    edit_weights(folder, lambda weights: weights["model.norm.weight"].fill_(float("nan")))
    assert_wrong_call("all NaN", folder, "--save", file, loads=True)


def test_other_inputs_and_dtypes_are_not_blamed_on_a_layer(folder, file):
    assert report(folder, "--against", file, "--prompts", folder / "prompts.txt")["ok"]
    (folder / "prompts.txt").write_text("5 6 7")
    assert_wrong_call("tokenizer differ", folder, "--against", file, "--prompts", folder / "prompts.txt", loads=True)
    assert_wrong_call("Pass --dtype float32", folder, "--against", file, "--dtype", "float16")
    edit_json(folder / "config.json", dtype="bfloat16")
    assert_wrong_call("Pass --dtype float32", folder, "--against", file, loads=True)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | {"vocab_size": 50})).save_pretrained(folder)
    assert_wrong_call("only 50 tokens", folder, "--against", file, loads=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: b"", "not JSON"),
        (lambda data: data[:999], "not JSON"),
        (lambda data: b"\x89PNG\r\n", "not JSON"),
        (lambda data: b"[1]", "not written by --save"),
        (lambda data: b'{"version": 1}', "not written by --save"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "has version 2"),
        (lambda data: data.replace(b'"output": "', b'"output": "0', 1), "is damaged"),
        (lambda data: data.replace(b'"calls"', b'"cells"'), "is damaged"),
    ],
)
def test_a_damaged_or_foreign_file_is_found_before_loading(change, words, folder, file):
    file.write_bytes(change(file.read_bytes()))
    assert_wrong_call(words, folder, "--against", file)


def test_wrong_paths_and_flags_are_found_before_loading(folder, file):
    assert_wrong_call("cannot read", folder, "--against", folder / "missing.json")
    assert_wrong_call("cannot write", folder, "--save", folder / "missing" / "new.json")
    assert_wrong_call("not a file", folder, "--save", folder)
    assert_wrong_call("--only does not apply", folder, "--save", file, "--only", "batch")
    assert_wrong_call("without --random-weights", folder, "--against", file, "--random-weights")


def test_a_full_disk_leaves_the_old_file(folder, file, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert_wrong_call("No space left", folder, "--save", file, loads=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(encoding, folder, file):
    text = json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True)
    file.write_text(text, encoding=encoding, newline="\r\n")
    assert report(folder, "--against", file)["ok"]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("--random-weights", "--dtype", "bfloat16")])
def test_a_gpu_has_the_bits_that_a_cpu_saved(flags, folder, file):
    assert report(folder, *flags, "--save", file)["ok"]
    found = report(folder, *flags, "--against", file, device="cuda")
    assert (found["first_difference"], found["problems"], found["notes"], found["changes"]) == (None, [], [], {})
