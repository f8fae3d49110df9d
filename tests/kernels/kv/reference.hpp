#pragma once

#include <gtest/gtest.h>

#include "tests/kernels/kv/case.hpp"

namespace jit::test {

// Whether `outputs` is what kv_write makes of `inputs`, and all else in them is as it was.
//
// The reference works in float64 and carries the interval that float32 arithmetic may reach through each
// rounding. So nearly every element has one right answer, and without norm and RoPE all do.
testing::AssertionResult is_kv_write_of(const KvCase& c, const tools::HostTensors& inputs,
                                        const tools::HostTensors& outputs);

// k and v, of `rows` by heads by channels. Row i holds slot i of `slots`, or zeros if that is padding.
tools::HostTensors kv_gather_of(const KvCase& c, const tools::HostTensors& inputs, const Extents& rows,
                                const std::vector<double>& slots);

}  // namespace jit::test
