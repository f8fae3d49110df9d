#pragma once

#include <functional>

#include "runtime/loading/loader.hpp"

namespace jit {

// Calls `make` on several threads, once for each distinct variant in the shard; it says whether it had
// to compile. When all are made, `verify` may still fail each one. A failure is reported with the spec's
// place, and stops nothing else.
BatchReport for_each_variant(const Loader& loader, const Manifest& manifest, const BatchOptions& options,
                             const std::function<bool(const Variant&)>& make,
                             const std::function<void(const Variant&)>& verify = {});

}  // namespace jit
