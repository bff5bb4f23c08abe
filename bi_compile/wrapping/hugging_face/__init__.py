"""What `wrap` knows about transformers. Nothing here imports it: a model of its kind has done so already."""

from bi_compile.wrapping.hugging_face.hooks import _RequireGradient
from bi_compile.wrapping.hugging_face.inputs import Inputs

__all__ = ["Inputs", "_RequireGradient"]  # the pickles of 0.1.0 look for them here
