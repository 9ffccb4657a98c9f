"""Tells from config.json alone, without transformers, whether a model can be trained."""

from typing import Any


def untrainable(config: dict[str, Any]) -> str | None:
    """Return why the model cannot be trained and what to do, or None if it can."""
    text = config.get("text_config")
    config = (text if isinstance(text, dict) else {}) | config
    classes = config.get("architectures")
    classes = [str(name) for name in classes] if isinstance(classes, list) else []
    if isinstance(quantized := config.get("quantization_config"), dict):
        return (
            f"its weights are quantized ({quantized.get('quant_method', 'by an unnamed method')}), and "
            "training needs them in bf16 or fp32; name a copy that is not quantized"
        )
    if config.get("is_encoder_decoder"):
        return "it has an encoder and a decoder; name a causal language model"
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        return "its tokens attend to later ones; name a causal language model"
    if classes and all(name.endswith("ForMaskedLM") for name in classes):
        return f"it is a masked language model ({classes[0]}); name a causal language model"
    return None
