"""Where clipping and the optimizers look up the functions that take all of a model's tensors at once."""

import importlib

import torch
from torch.nn.utils import clip_grad

_optimizer = importlib.import_module("torch.optim.optimizer")  # whose name torch.optim deletes
GROUPING = [(each, "_group_tensors_by_device_and_dtype") for each in (clip_grad, _optimizer)]
TOTAL_NORM = [(clip_grad, "_get_total_norm"), (torch.nn.utils, "get_total_norm")]
