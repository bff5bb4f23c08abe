"""`wrap` of a Trainer. The tests in tests/jobs run whole jobs, and TRL's trainers."""

import copy

import pytest
import torch
import transformers
from support import DEVICE
from tiny_models import llama, prompt, said

import bi_compile
from bi_compile.wrapping import compiler_of


class Watching(transformers.TrainerCallback):
    def on_optimizer_step(self, *_, model, **__):
        self.seen = bi_compile.is_batch_invariant_mode_enabled(), compiler_of(model) is not None


def trainer_for(tmp_path, is_made_anew=False):
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=DEVICE == "cpu")
    rows = [dict.fromkeys(("input_ids", "labels"), prompt(5).cpu()) for _ in range(2)]
    model = {"model_init": lambda: llama()} if is_made_anew else {"model": llama()}
    return transformers.Trainer(**model, args=arguments, train_dataset=rows, callbacks=[Watching()])


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_the_optimizer_is_covered_until_unwrap(tmp_path, is_made_anew):
    trainer = bi_compile.wrap(bi_compile.wrap(trainer_for(tmp_path, is_made_anew)))
    watching = next(each for each in trainer.callback_handler.callbacks if type(each) is Watching)
    with torch.enable_grad(), said() as messages:
        trainer.train()
        assert watching.seen == (True, True) and not messages
        bi_compile.unwrap(trainer).train()
    assert watching.seen == (False, False)


def test_stock_compiling_is_refused(tmp_path):
    (trainer := trainer_for(tmp_path)).args.torch_compile = True  # as an argument, it would turn TF32 on for good
    with pytest.raises(ValueError, match="Pass compile=True"):
        bi_compile.wrap(trainer)


def test_a_copy_trains_itself(tmp_path):
    twin = copy.deepcopy(trainer := bi_compile.wrap(trainer_for(tmp_path)))
    with torch.enable_grad():
        twin.train()
    assert (trainer.state.global_step, twin.state.global_step) == (0, 1)
