"""A model's activation, as an epilogue."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu({0})": functional.silu,
    "gelu({0})": functional.gelu,
    "gelu_tanh({0})": lambda v: functional.gelu(v, approximate="tanh"),
    "relu({0})": functional.relu,
    "relu({0}) * relu({0})": lambda v: functional.relu(v).square(),
}


@dataclass(frozen=True)
class Activation:
    """If `gated`, it takes the gate and up halves of a row."""

    function: str
    gated: bool

    @property
    def epilogue(self) -> str:
        return f"{self.function.format('gate')} * up" if self.gated else self.function.format("y")

    def __call__(self, y: Tensor) -> Tensor:
        if not self.gated:
            return _FUNCTIONS[self.function](y)
        gate, up = y.chunk(2, -1)
        return _FUNCTIONS[self.function](gate) * up


@dataclass(frozen=True)
class _ClampedSwiglu(Activation):
    alpha: float
    limit: float

    @property
    def epilogue(self) -> str:
        gate, up = f"min(gate, {self.limit})", f"clamp(up, {-self.limit}, {self.limit})"
        return f"{gate} * sigmoid({self.alpha} * {gate}) * ({up} + 1)"

    def __call__(self, y: Tensor) -> Tensor:
        gate, up = y.chunk(2, -1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + 1)


def clamped_swiglu(module: torch.nn.Module) -> list[Activation]:
    """gpt-oss's activation, as a guess for `recognize`, if the module has its constants."""
    alpha, limit = getattr(module, "alpha", None), getattr(module, "limit", None)
    if isinstance(alpha, int | float) and isinstance(limit, int | float):
        return [_ClampedSwiglu("clamped SwiGLU", True, alpha, limit)]
    return []


def recognize(activate: Callable[[Tensor], Tensor], gated: bool, *guesses: Activation) -> Activation | None:
    """By trying it, since a model may override what its config names. The values reach past any clamp."""
    gate = torch.linspace(-7, 7, 57, dtype=torch.float32, device="cpu").sinh()[None]
    y = torch.cat([gate, gate.roll(9)], -1) if gated else gate
    found = activate(y)
    known = (*(Activation(function, gated) for function in _FUNCTIONS), *(guesses if gated else ()))
    return next((each for each in known if torch.allclose(found, each(y), rtol=1e-5, atol=1e-4)), None)
