#pragma once

#include <jit/ops.hpp>
#include <jit/runtime.hpp>

#include "tests/support/tensors.hpp"
#include "tools/kernjit/run/run.hpp"

namespace jit::test {

// 4-bit weights as a checkpoint holds them, with a number for each element, scale and zero.
struct FourBit {
  struct Kind {
    std::string format = "mxfp4";
    std::int64_t group = 32;
    DType scale_dtype = DType::u8;
    bool zeros = false;

    PackingSpec packing(std::vector<Size> shape) const {
      return {format, kPackingVersion, std::move(shape), group, scale_dtype, zeros};
    }
  };

  Kind kind;
  Extents shape;  // [..., N, K].
  std::vector<double> codes, scales, zeros;
  std::vector<double> tensor_scales;  // Of each matrix: 1 in a format that has none.

  // Random, with scales that keep sums of small integers exact, on tensor cores too.
  FourBit(Kind kind, const std::vector<Size>& sizes);

  PackingSpec packing() const { return kind.packing({shape.begin(), shape.end()}); }
  // The spec of pack4, its inputs and its outputs.
  Pack4Spec pack_spec() const;
  tools::HostTensors checkpoint() const;
  tools::HostTensors pack(Runtime& runtime) const;

  // These put the weights into a call's inputs, as NAME and NAME_scale. The second is for references: its
  // values are float32, from docs/4-bit.md alone, and its scale is one for the block "tensor".
  tools::HostTensors packed_in(tools::HostTensors inputs, const std::string& name, Runtime& runtime) const;
  tools::HostTensors widened_in(tools::HostTensors inputs, const std::string& name) const;
};

}  // namespace jit::test
