"""`bi-compile check`, on saved configurations and tiny saved models."""

import json
import re
import sys

import pytest
import torch
import transformers
from support import DEVICE
from tiny_models import SIZES, TEXT, TEXTS, llama, tokenizer
from typer.testing import CliRunner

from bi_compile.command import checking, inputs, loading, main
from bi_compile.command.app import app

TWO_STACKS = {"vocab_size": 500, "d_model": 96, "pad_token_id": 0, "decoder_start_token_id": 1}
DYNAMIC_ROPE = TEXT | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
RELEASED_KEYS = "model", "dtype", "random_weights", "ok", "ours", "stock", "problems", "notes", "fingerprint"
HEADS = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def saved(folder, kind, **config):
    transformers.AutoConfig.for_model(kind, **config).save_pretrained(folder)
    return folder


def statuses(report):
    return {axis["name"]: axis["status"] for axis in report["axes"]}


def test_a_decoder_from_its_configuration(tmp_path, request):
    if DEVICE == "cpu":
        request.getfixturevalue("with_our_pointwise")
    sizes = {"num_hidden_layers": 80, "hidden_size": 512, "num_key_value_heads": 2}
    sizes["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    result = check(saved(tmp_path, "llama", **TEXT | sizes), "--random-weights", "--layers", 1, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["ok"], found["stock"]["ok"]) == (0, True, False), result.stdout
    assert "not quantized" in found["notes"][0]
    ours = statuses(found["ours"])
    assert ours.pop("CUDA graphs") == ("passed" if DEVICE == "cuda" else "untested")
    assert [*ours.values()] == ["passed"] * 7 and [*ours][-1] == "eager and compiled"
    assert [*found] == [*RELEASED_KEYS, "eager"] and [*statuses(found["eager"]).values()] == ["passed"] * 6
    assert found["fingerprint"]["torch"] == torch.__version__ and "Compiling" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "passed"),
    [
        ("bert", TEXT, 6),
        ("t5", TWO_STACKS | {"d_ff": 64, "num_heads": 2}, 7),
        ("gpt2", {"n_embd": 64, "n_head": 2, "architectures": ["GPT2ForSequenceClassification"]}, 6),
        ("vit", SIZES | {"image_size": 32}, 4),
        ("whisper", TWO_STACKS | HEADS | {"num_mel_bins": 8, "max_source_positions": 10}, 5),
    ],
)
def test_other_kinds_of_model(kind, config, passed, tmp_path, with_our_pointwise):
    result = check(saved(tmp_path, kind, **config), "--random-weights", "--layers", 1, "--device", "cpu", "--json")
    assert result.exit_code == 0, result.stdout
    assert [*statuses(json.loads(result.stdout)["ours"]).values()].count("passed") == passed


def test_a_model_that_runs_no_graph_is_checked_in_the_eager_executor(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        result = check(saved(tmp_path, "llama", **DYNAMIC_ROPE), "--random-weights", "--layers", 1, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["problems"]) == (0, []), result.stdout
    assert "No part of the model became a graph" in found["notes"][0]
    assert [*statuses(found["ours"]).values()] == ["passed"] * 6 + ["untested"] * 2


def test_the_eager_results_are_printed_before_anything_is_compiled(tmp_path, monkeypatch):
    def stop(*_):
        raise SystemExit(7)

    monkeypatch.setattr(checking, "_compiled_report", stop)
    result = check(saved(tmp_path, "llama", **TEXT), "--random-weights", "--layers", 1)
    assert result.exit_code == 7 and re.search(r"decode and prefill .*\| passed", result.stdout)


def test_no_compile_traces_nothing_and_says_what_it_left_out(tmp_path, only_dynamo):
    arguments = saved(tmp_path, "llama", **TEXT), "--random-weights", "--layers", 1, "--no-compile"
    table, found = check(*arguments), json.loads(check(*arguments, "--json").stdout)
    assert table.exit_code == 0 and table.stdout.endswith("The compiled path was not checked.\nInvariant.\n")
    assert found["ok"] and [*statuses(found["ours"]).values()] == ["passed"] * 6 + ["untested"] * 2
    assert not torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_stock_kernels_in_our_place_exit_with_1(tmp_path, only_dynamo):
    llama(hidden_size=512).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS * 3))
    result = check(tmp_path, "--prompts", tmp_path / "prompts.txt", "--only", "padding")
    assert result.exit_code == 1 and result.stdout.endswith("NOT invariant.\n")
    assert result.stdout.count("FAILED") >= 2 and "alone" not in result.stdout


@pytest.mark.parametrize(
    ("kind", "config", "words"),
    [
        ("llama", DYNAMIC_ROPE | {"max_position_embeddings": 1}, "dynamic"),
        ("fnet", TEXT, "Uncovered operator: aten._fft"),
    ],
)
def test_a_refusal_exits_with_1_and_gives_its_reason(kind, config, words, tmp_path):
    result = check(saved(tmp_path, kind, **config), "--random-weights")
    assert result.exit_code == 1 and words in result.stdout and result.stdout.endswith("Refused.\n")


def test_a_wrong_call_gets_one_line(tmp_path, monkeypatch):
    def assert_refused(words, *arguments):
        result = check(*arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert words in result.stderr.splitlines()[-1]

    assert_refused("no config.json", tmp_path)
    assert_refused("no folder", tmp_path / "missing")
    folder = saved(tmp_path, "llama", **TEXT)
    assert_refused("Pass --random-weights", folder)
    assert_refused("no device 'tpu'", folder, "--device", "tpu")
    assert_refused("float8", folder, "--dtype", "float8")
    assert_refused("--layers needs", folder, "--layers", 2)
    assert_refused("cannot read", folder, "--prompts", tmp_path / "missing")
    assert_refused("its tokenizer", folder, "--random-weights", "--prompts", tmp_path / "config.json")
    assert_refused("nothing that was", folder, "--random-weights", "--only", "cuda-graphs", "--device", "cpu")
    assert_refused("--no-compile was given", folder, "--random-weights", "--only", "eager", "--no-compile")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_refused("no-such-compiler was not found", folder, "--device", "cpu")


def test_remote_code_does_not_run_unasked(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    result = check(tmp_path, "--random-weights")
    assert result.exit_code == 2 and "--trust-remote-code" in result.stderr and not (tmp_path / "ran").exists()


def test_a_missing_extra_gets_one_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="2"):
        main()
    assert capsys.readouterr().err.endswith("Run pip install 'bi-compile[transformers]'.\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompts_as_people_save_them(encoding, newline, tmp_path):
    prompts = ["Où est le café? 5 €", "“Quoted”, with a comma, <b>markup</b> &amp; all"]
    (path := tmp_path / "prompts.txt").write_bytes(newline.join([prompts[0], " ", prompts[1], ""]).encode(encoding))
    assert inputs.read_prompts(path) == prompts


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\xff\xfe\n\0", b" \n"])
def test_an_empty_file_has_no_prompts(content, tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes(content)
    with pytest.raises(inputs.WrongCall, match="has no prompts"):
        inputs.read_prompts(path)


def test_few_layers_keep_each_kind_of_layer(tmp_path):
    folder = saved(tmp_path, "gemma3_text", **TEXT | {"num_hidden_layers": 26})
    model = loading.load_model(str(folder), torch.device("cpu"), "auto", 2, False)
    assert model.config.layer_types == ["sliding_attention", "full_attention"] and len(model.model.layers) == 2


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_variable_turns_off_the_steps_in_a_log(tmp_path, monkeypatch, setting):
    monkeypatch.setenv("BI_COMPILE_PROGRESS", setting)
    result = check(saved(tmp_path, "llama", **TEXT), "--random-weights", "--no-compile")
    assert result.exit_code == 0 and ("Loading" in result.stderr) == (setting == "1")
