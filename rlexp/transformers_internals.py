"""The parts of transformers that it does not promise to keep. No other module imports them.

A minor release can move them, so pyproject.toml allows only the one that the tests run with.
"""

from transformers.activations import ACT2FN
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama import modeling_llama
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.quantizers.quantizers_utils import should_convert_module

__all__ = [
    "ACT2FN",
    "Gemma2RMSNorm",
    "GradientCheckpointingLayer",
    "Olmo2RMSNorm",
    "WeightConverter",
    "WeightRenaming",
    "dot_natural_key",
    "get_model_conversion_mapping",
    "modeling_llama",
    "rename_source_key",
    "revert_weight_conversion",
    "should_convert_module",
]
