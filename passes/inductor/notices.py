"""What PyTorch logs on the way to compiling for a CPU, and that tells our users nothing."""

import functools
import importlib
import logging

import torch


@functools.cache
def skip_cuda_notice() -> None:
    """Inductor imports this module for its include paths, and it reports a CUDA toolkit that has no GPU."""

    def is_news(record: logging.LogRecord) -> bool:
        return "No CUDA runtime is found" not in record.getMessage()

    if torch.cuda.is_available():
        return
    logger = logging.getLogger("torch.utils.cpp_extension")
    logger.addFilter(is_news)
    try:
        importlib.import_module(logger.name)
    finally:
        logger.removeFilter(is_news)
