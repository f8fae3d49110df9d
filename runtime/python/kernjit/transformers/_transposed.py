"""FP8 experts of a model that holds them as [E, K, N], perhaps with alternating gate and up columns.

They load and save in the model's order, with their scales transposed alike, and run in that of `moe`.
"""

import dataclasses

import torch
from torch import Tensor

from .._gate_order import gate_first, interleaved
from ._layers import Experts


class TransposedExperts(Experts):
    def _declare(self, name: str) -> None:
        codes, scale, *_ = self.matrices[name].tensors(name, self.shapes[name])
        self.expected[name] = codes._replace(shapes=[tuple(getattr(self, name).shape)])
        experts, rows, columns = scale.shapes[0]
        self.expect(scale._replace(shapes=[(experts, columns, rows)]), torch.float32)

    def finish_loading(self) -> None:
        super().finish_loading()
        for name, format in self.matrices.items():
            codes, scale = getattr(self, name), getattr(self, name + format.scale_suffix)
            codes.data, scale.data = codes.data.mT, scale.data.mT
            if self.stacking.is_interleaved(name):
                codes.data = gate_first(codes.data)
                self._put_gate_biases_first()
                if isinstance(format.block, str):
                    scale.data = gate_first(scale.data)
                else:  # Half of each block's rows are gate's, and half are up's.
                    scale.data = torch.cat([scale.data, scale.data], 1)
                    rows, columns = format.block
                    self.matrices[name] = dataclasses.replace(format, block=(rows // 2, columns))
            codes.data = codes.data.contiguous()
            scale.data = scale.data.clone(memory_format=torch.contiguous_format)  # Axes of extent 1 too.
        for name, stored in self.expected.items():  # A state dict has them as they are now.
            self.expected[name] = stored._replace(shapes=[tuple(self.get_parameter(name).shape)])

    def as_stored(self) -> dict[str, Tensor]:
        """Copies, which stay off the GPU since saving holds those of every layer at once."""
        stored = {name: parameter.data.cpu() for name, parameter in self.named_parameters()}
        for name, format in self.matrices.items():
            scale, bias = name + format.scale_suffix, f"{name}_bias"
            if self.stacking.is_interleaved(name):
                by_row = isinstance(format.block, str)
                stored[scale] = interleaved(stored[scale]) if by_row else stored[scale].chunk(2, 1)[0]
                stored.update({key: interleaved(stored[key]) for key in (name, bias) if key in stored})
            stored.update({key: stored[key].mT.contiguous() for key in (name, scale)})
        return stored
