#include "tests/support/compiles.hpp"

#include <set>

#include <gtest/gtest.h>

#include "compiler/backend/backends.hpp"
#include "compiler/backend/resources.hpp"
#include "compiler/plan/planner.hpp"

namespace jit::test {

void expect_compiles_cleanly(const std::string& spec_json, Target target) {
  SCOPED_TRACE(spec_json);
  const Spec spec = Spec::parse(spec_json);
  std::set<std::string> seen;
  for (const RowRange rows : variants_of(spec, target)) {
    const Plan plan = plan_for(spec, target, rows);
    const Source source = emit(spec, plan, target);
    if (!seen.insert(source.text).second) continue;

    const std::string log = Nvrtc::get().compile(source).log;
    SCOPED_TRACE(testing::Message() << name_of(target) << ", " << plan.name << '\n' << log);
    EXPECT_EQ(log.find("Potential Performance Loss"), std::string::npos);
    EXPECT_EQ(log.find("warning"), std::string::npos);
    for (const std::string& symbol : source.symbols) {
      const Resources used = resources_of(log, symbol);
      EXPECT_GT(used.registers, 0) << "the log has no report on " << symbol;
      EXPECT_EQ(used.stack_bytes, 0) << symbol;
    }
  }
}

}  // namespace jit::test
