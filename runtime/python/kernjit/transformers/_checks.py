"""What Transformers lets pass in a quantized checkpoint, though the model would compute nonsense."""

from typing import Any

from .._formats import Format
from ._layers import Layer
from ._packed_formats import GROUP_SCALES, PackedFormat


def _stored_name(key: str, format: Format) -> str:
    return key.replace(GROUP_SCALES, format.scale_suffix)


def _check_keys(model: Any, format: Format, keys: dict[str, Any]) -> None:
    report, modules = model.kernjit_report, dict(model.named_modules())
    converted = tuple(f"{name}." for name in report.converted)
    # In this order, a missing matrix is named before its scales.
    for key in sorted(_stored_name(key, format) for key in keys["missing_keys"]):
        if key.startswith(converted):
            raise ValueError(f"the checkpoint lacks {key}, and does not list that module as unquantized")
    for key in sorted(_stored_name(key, format) for key in keys["unexpected_keys"]):
        if isinstance(format, PackedFormat) and key.startswith(converted):  # Such as g_idx.
            raise ValueError(f"the checkpoint has {key}, which its {format.name} layer would not use")
        if key.endswith(format.scale_suffix):
            owner, _, role = key.rpartition(".")
            reasons = {name: why for name, why in report.left.items() if key.startswith(f"{name}.")}
            if owner in modules and role == f"weight{format.scale_suffix}" and not key.startswith(converted):
                reasons.setdefault(owner, f"it is a {type(modules[owner]).__name__}")
            for name, why in reasons.items():
                raise ValueError(f"the checkpoint has {name} in {format.name}, but it cannot run so: {why}")


def check_loaded(model: Any, format: Format, keys: dict[str, Any]) -> None:
    _check_keys(model, format, keys)
    for path, layer in model.named_modules():
        for name, expected in layer.expected.items() if isinstance(layer, Layer) else ():
            found, key = getattr(layer, name), _stored_name(f"{path}.{name}", format)
            is_int = not expected.is_floating_point() and not name.endswith(GROUP_SCALES)
            if found.shape != expected.shape or (is_int and found.dtype != expected.dtype):
                raise ValueError(
                    f"the checkpoint has {key} as {found.dtype} {list(found.shape)}, "
                    f"and its config implies {expected.dtype} {list(expected.shape)}"
                )
