"""Tells from config.json alone, without transformers, whether a model can be trained."""

from typing import Any


def untrainable(config: dict[str, Any]) -> str | None:
    """Returns why the model cannot be trained and what to do, or None if it can be."""
    text_config = config.get("text_config")
    if isinstance(text_config, dict):
        config = text_config | config

    quantization = config.get("quantization_config")
    if isinstance(quantization, dict):
        method = quantization.get("quant_method", "by an unnamed method")
        return (
            f"its weights are quantized ({method}), and "
            "training needs them in bf16 or fp32; name a copy that is not quantized"
        )
    if config.get("is_encoder_decoder"):
        return "it has an encoder and a decoder; name a causal language model"
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        return "its tokens attend to later ones; name a causal language model"

    architectures = config.get("architectures")
    classes = [str(name) for name in architectures] if isinstance(architectures, list) else []
    if classes and all(name.endswith("ForMaskedLM") for name in classes):
        return f"it is a masked language model ({classes[0]}); name a causal language model"
    return None
