"""The plugin behind `vllm serve MODEL --quantization kernjit`."""

NAME = "kernjit"


def register() -> None:
    """vLLM calls this in each of its processes, used or not. So it only adds a name, and imports no layer."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from ._selection import Selection

    register_quantization_config(NAME)(Selection)
