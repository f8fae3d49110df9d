"""What loading did to a model."""

from dataclasses import dataclass, field

from ._blocks import FusedBlock
from ._paging import Paging


@dataclass
class Report:
    """The names of the modules that run in `format`, and those that were left, each with the reason."""

    converted: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    format: str = "FP8"
    _blocks: dict[str, FusedBlock] = field(default_factory=dict, repr=False, compare=False)
    _paging: Paging | None = field(default=None, repr=False, compare=False)

    @property
    def fusions(self) -> dict[str, list[str]]:
        """For each decoder block that has any, those that its next pass without gradients would use."""
        return {name: fusions for name, block in self._blocks.items() if (fusions := block.fusions())}

    @property
    def fused(self) -> list[str]:
        return list(self.fusions)

    @property
    def paged(self) -> bool:
        """Whether the next plain `generate` would keep a paged cache."""
        return self._paging is not None and self._paging.why_not() is None

    def __str__(self) -> str:
        fusions = self.fusions
        lines = [f"kernjit: modules in {self.format}: {len(self.converted)}, fused blocks: {len(fusions)}"]
        used = [each for block in fusions.values() for each in block]
        if used:
            counts = (f"{each} in {used.count(each)}" for each in dict.fromkeys(used))
            lines.append(f"  fusions: {', '.join(counts)}")
        if self._paging is not None:
            lines.append(f"  generate uses {self._paging}")
        for reason in dict.fromkeys(self.left.values()):
            first, *others = (name for name, why in self.left.items() if why == reason)
            lines.append(f"  left {first}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join(lines)
