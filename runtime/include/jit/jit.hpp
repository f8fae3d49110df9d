#pragma once

#include <jit/version.h>
#include <jit/call.hpp>
#include <jit/dtype.hpp>
#include <jit/error.hpp>
#include <jit/kernel.hpp>
#include <jit/ops.hpp>
#include <jit/runtime.hpp>
#include <jit/spec.hpp>
#include <jit/tensor.hpp>
