#pragma once

#include <stdexcept>

namespace jit {

// A failure of the host: no driver, no compiler, a failed CUDA call.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A spec, file or argument that the caller has to correct.
struct InputError : Error {
  using Error::Error;
};

}  // namespace jit
