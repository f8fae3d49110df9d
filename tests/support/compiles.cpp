#include "tests/support/compiles.hpp"

#include <set>

#include <gtest/gtest.h>

#include "compiler/backend/backends.hpp"
#include "compiler/backend/resources.hpp"
#include "compiler/plan/planner.hpp"

namespace jit::test {

void expect_compiles_cleanly(const Spec& spec, const Plan& plan, Target target) {
  const Source source = emit(spec, plan, target);
  const std::string log = Nvrtc::get().compile(source).log;
  SCOPED_TRACE(testing::Message() << spec.canonical() << name_of(target) << ", " << plan.name << '\n' << log);
  EXPECT_EQ(log.find("Potential Performance Loss"), std::string::npos);
  EXPECT_EQ(log.find("warning"), std::string::npos);
  for (const std::string& symbol : source.symbols) {
    const Resources used = resources_of(log, symbol);
    EXPECT_GT(used.registers, 0) << "the log has no report on " << symbol;
    EXPECT_EQ(used.stack_bytes, 0) << symbol;
  }
}

void expect_compiles_cleanly(const std::string& spec_json, Target target) {
  const Spec spec = Spec::parse(spec_json);
  std::set<std::string> seen;
  for (const RowRange rows : variants_of(spec, target)) {
    const Plan plan = plan_for(spec, target, rows);
    if (seen.insert(emit(spec, plan, target).text).second) expect_compiles_cleanly(spec, plan, target);
  }
}

}  // namespace jit::test
