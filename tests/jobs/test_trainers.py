import copy
import logging
import re

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from support import DEVICE, assert_same_bits, changed
from tiny_models import TEXTS, llama, prompt, said, tokenizer

import bi_compile
from bi_compile.wrapping.generation import served

SETTINGS = {"use_cpu": DEVICE == "cpu", "save_strategy": "no", "disable_tqdm": True, "max_steps": 2}
SETTINGS |= {"per_device_train_batch_size": 2, "logging_steps": 1, "learning_rate": 0.01, "pad_to_multiple_of": 16}


def with_an_end():
    (made := tokenizer()).eos_token = "2"
    return made


def test_a_trainer_evaluates_and_resumes(output_of):
    stock, ours = re.findall(
        r"(\d+) of 16 outputs follow the batch size, (\d+) weights", output_of("train_and_resume.py")
    )
    assert ours == ("0", "0")
    assert int(stock[0]) > 0 and (int(stock[1]) > 0 or DEVICE == "cuda")


def ratios_and_hashes(output_of, *flags):
    printed = "".join(output_of("grpo_trainer.py", *flags, threads=threads) for threads in (2, 1))
    return {*re.findall(r"before an update: (\S+)", printed)}, len({*re.findall(r"hashes to (\w+)", printed)})


def test_grpo_has_a_ratio_of_one_and_repeats_on_fewer_cores(output_of):
    assert ratios_and_hashes(output_of) == ({"0"}, 1)


def test_stock_grpo_has_another_ratio_and_does_not_repeat(output_of):
    rows = torch.randn(64, 1536)
    weights = [torch.randn(shape) for shape in ((192, 576), (576, 576), (1536, 576), (576, 1536))]
    pairs = [(rows[:, : weight.shape[1]].contiguous(), weight.T) for weight in weights]
    if DEVICE == "cpu" and not any(changed(x[:16] @ weight, (x @ weight)[:16]) for x, weight in pairs):
        pytest.skip("on this CPU, as on AMD's Zen 3, stock's products have the same bits for a sample and for a batch")
    ratios, hashes = ratios_and_hashes(output_of, "--stock")
    assert ratios != {"0"} and (hashes == 2 or DEVICE == "cuda")


def grpo(model, tmp_path, lora=True, **settings):
    config = trl.GRPOConfig(
        tmp_path, **SETTINGS | settings, num_generations=2, max_completion_length=12, temperature=0.7
    )
    return trl.GRPOTrainer(
        model,
        lambda completions, **_: [sum(map(ord, each)) for each in completions],
        config,
        Dataset.from_dict({"prompt": TEXTS}),
        processing_class=with_an_end(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False) if lora else None,
    )


def sampled_and_scored(trainer):
    """For each step, the log-probabilities that a rollout was drawn from, and those that its loss is made of."""
    generate, score, logits, pairs = trainer.model.generate, trainer._get_per_token_logps_and_entropies, [], []

    def generate_and_keep(**inputs):
        out = generate(**inputs, return_dict_in_generate=True, output_logits=True)
        logits[:] = zip(out.sequences.tolist(), torch.stack(out.logits, 1), strict=True)
        return out.sequences

    def score_and_keep(model, ids, mask, count, **named):
        scored = score(model, ids, mask, count, **named)
        for row, length, own in zip(ids, mask[:, -count:].sum(1), scored[0].detach(), strict=True):
            end = len(row) - count + length
            drawn = next(x for whole, x in logits if whole[:end] == row[:end].tolist())[:length]
            with bi_compile.set_batch_invariant_mode():
                sampled = (drawn / 0.7).log_softmax(1).gather(1, row[-count:][:length, None])[:, 0]
            pairs.append((sampled, own[:length]))
        return scored

    trainer.model.generate, trainer._get_per_token_logps_and_entropies = generate_and_keep, score_and_keep
    with torch.enable_grad():
        trainer.train()
    return [torch.cat(each) for each in zip(*pairs, strict=True)]


@pytest.mark.parametrize("what, dtype, bf16, lora", [
    ("the model before", torch.float32, False, True),
    ("the model before", torch.bfloat16, True, True),
    ("the model afterwards", torch.float32, True, True),
    ("the model afterwards", torch.float32, False, False),
    ("the trainer", torch.bfloat16, True, True),
    ("the trainer", torch.float32, True, False),
    ("the trainer, with a head in float32", torch.bfloat16, True, True),
    ("the trainer, with a head in float32", torch.float32, True, False),
    ("the trainer, to be compiled", torch.bfloat16, True, True),
])  # fmt: skip
def test_the_trainer_has_the_log_probabilities_of_the_fast_loop(what, dtype, bf16, lora, tmp_path, caplog, monkeypatch):
    trials, try_out, model = [], served.try_out, llama(dtype)
    monkeypatch.setattr(served, "try_out", lambda *arguments: trials.append(1) or try_out(*arguments))
    settings = {"bf16": bf16, "max_steps": 4, "gradient_accumulation_steps": 2, "cast_lm_head_to_fp32": "head" in what}
    trainer = grpo(bi_compile.wrap(model) if "before" in what else model, tmp_path, lora, **settings)
    if "before" not in what:
        bi_compile.wrap(trainer if "trainer" in what else trainer.model, compile="compiled" in what or None)
    with caplog.at_level(logging.INFO, "bi_compile"), said() as messages:
        assert_same_bits(*sampled_and_scored(trainer))
    assert "own loop" not in caplog.text and 1 <= len(trials) <= 2 and not messages


def test_stock_has_other_log_probabilities(tmp_path):
    assert changed(*sampled_and_scored(grpo(llama(), tmp_path, bf16=False))) > 0


def test_our_head_has_the_values_and_the_gradients_of_trls(monkeypatch):
    def results():
        hidden, weight, bias = (x.clone().requires_grad_() for x in operands)
        settings = (
            0.7,
            64,
            5.0,
            0.5,
            ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"),
            None,
            None,
            290,
        )
        with torch.enable_grad():
            both = trl.kernels.ChunkedLogProbFunction.apply(hidden, weight, bias, targets, *settings)[:5]
            (both[0].sum() + 0.3 * both[1].sum()).backward()
        return *both, hidden.grad, weight.grad, bias.grad

    operands = [torch.randn(shape, device=DEVICE) for shape in ((9, 32), (300, 32), (300,))]
    targets = prompt(9) % 290
    want = results()
    monkeypatch.setattr("bi_compile.adapters.trl.MOST_LOGITS", 4 * 300)
    with bi_compile.set_batch_invariant_mode():
        torch.testing.assert_close(results(), want, atol=1e-4, rtol=1e-4)


def test_a_reference_model_is_wrapped_too_and_starts_at_no_divergence(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    trainer = bi_compile.wrap(grpo(str(tmp_path / "model"), tmp_path, lora=False, beta=0.1, num_iterations=2))
    with torch.enable_grad():
        trainer.train()
    first, second = (each["kl"] for each in trainer.state.log_history[:2])
    assert first == 0 < second


def test_dpo_starts_with_no_reward_although_it_asks_its_models_for_different_outputs(tmp_path):
    model, rows = llama(torch.bfloat16, initializer_range=0.3), {"chosen": [" 5 6"] * 3, "rejected": [" 7"] * 3}
    config, rows = trl.DPOConfig(tmp_path, **SETTINGS), Dataset.from_dict(rows | {"prompt": TEXTS})
    trainer = trl.DPOTrainer(model, copy.deepcopy(model), config, train_dataset=rows, processing_class=with_an_end())
    with torch.enable_grad():
        bi_compile.wrap(trainer).train()
    first, second = ((each["rewards/chosen"], each["rewards/rejected"]) for each in trainer.state.log_history[:2])
    assert first == (0, 0) != second


@pytest.mark.parametrize("kind, rows", [
    ("SFT", {"text": TEXTS}),
    ("DPO", {"prompt": TEXTS, "chosen": [" 5 6"] * 3, "rejected": [" 7"] * 3}),
])  # fmt: skip
def test_other_trainers_take_the_steps_of_stock(kind, rows, tmp_path):
    def losses(wrap):
        config = getattr(trl, f"{kind}Config")(tmp_path, **SETTINGS, bf16=False)
        arguments = {"args": config, "train_dataset": Dataset.from_dict(rows), "processing_class": with_an_end()}
        trainer = wrap(getattr(trl, f"{kind}Trainer")(str(tmp_path / "model"), **arguments))
        with torch.enable_grad():
            trainer.train()
        return [each["loss"] for each in trainer.state.log_history[:2]]

    llama().save_pretrained(tmp_path / "model")
    with said() as messages:
        assert losses(bi_compile.wrap) == pytest.approx(losses(lambda trainer: trainer), 1e-3)
    assert not messages
