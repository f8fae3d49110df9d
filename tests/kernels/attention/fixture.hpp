#pragma once

#include "tests/kernels/attention/reference.hpp"
#include "tests/support/targets.hpp"

namespace jit::test {

using tools::HostTensors;

class AttentionFixture : public OnEachTarget {
 protected:
  using Sequences = std::vector<AttentionCase::Sequence>;

  // Lengths lie on and beside the ends of pages and tiles. A GPU gets longer ones.
  static Sequences decode();
  static Sequences speculation();
  static Sequences mixed();  // Both of those, among whole and chunked prefills.

  // A kernel for each plan that is on offer for so many rows, by name.
  static std::map<std::string, Kernel> every_plan(const std::string& json, std::int64_t rows);

  // Compares every plan with the reference.
  static void check(const AttentionCase& c, const HostTensors& inputs);
  static void check(const AttentionCase& c) { check(c, c.inputs()); }
  // The same for each kind of batch, in place of the case's own. `cpu` has one kernel, and gets only the mix.
  static void check_batches(AttentionCase c);
};

}  // namespace jit::test
