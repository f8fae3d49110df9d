"""The plugin behind `vllm serve MODEL --quantization kernjit`."""

NAME = "kernjit"
BACKEND = "KERNJIT"
VLLM_RELEASE = "0.36"


def knows_this_vllm() -> bool:
    """The plugin uses classes inside vLLM, which change from one release to the next."""
    import vllm

    return bool(vllm.__version__.startswith(f"{VLLM_RELEASE}."))


def register() -> None:
    """vLLM calls this in each of its processes, used or not. So it only adds names, and imports no layer."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from ._selection import Selection

    register_quantization_config(NAME)(Selection)
    if knows_this_vllm():
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if BACKEND not in AttentionBackendEnum.__members__:
            register_backend(BACKEND, f"{__name__}._attention.KernjitBackend")
