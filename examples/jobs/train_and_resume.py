"""A Trainer whose evaluation ignores the batch size, and whose run can be resumed on a machine with fewer cores."""

import sys
import tempfile
import warnings

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

import bi_compile

warnings.filterwarnings("ignore", "A random operator")  # dropout follows the batch, and repeats with the seed
name = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
rows = [{**tokenizer("A cat sat. " * count), "label": count % 2} for count in range(1, 17)]


def trainer_for(folder: str, wrap: bool) -> Trainer:
    set_seed(0)
    arguments = TrainingArguments(
        folder, max_steps=4, save_steps=2, bf16=True, max_grad_norm=0.1, use_cpu=not torch.cuda.is_available()
    )
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    return bi_compile.wrap(trainer) if wrap else trainer


def evaluated(trainer: Trainer, batch_size: int) -> np.ndarray:
    trainer.args.per_device_eval_batch_size = batch_size
    return trainer.predict(rows).predictions


for wrap in (False, True):
    with tempfile.TemporaryDirectory() as folder:
        torch.set_num_threads(2)
        (unbroken := trainer_for(folder, wrap)).train()
        torch.set_num_threads(1)
        (resumed := trainer_for(folder, wrap)).train(resume_from_checkpoint=f"{folder}/checkpoint-2")
        outputs = np.any(evaluated(unbroken, 1) != evaluated(unbroken, 16), axis=1).sum()
    pairs = zip(unbroken.model.parameters(), resumed.model.parameters(), strict=True)
    weights = sum(int((first != second).sum()) for first, second in pairs)
    print(f"{'wrapped' if wrap else 'stock'}: {outputs} of 16 outputs follow the batch size, {weights} weights differ")
