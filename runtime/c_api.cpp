#include <jit/c_api.h>

#include <cxxabi.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <jit/call.hpp>
#include <jit/runtime.hpp>

#include "compiler/spec/parsed.hpp"
#include "runtime/dlpack.hpp"
#include "runtime/launch/device.hpp"

struct kernjit_spec : jit::Spec {};
struct kernjit_runtime : jit::Runtime {};
struct kernjit_kernel : jit::Kernel {};

namespace jit {
namespace {

// The exception is kept in place of a copy of its message, so that reporting one cannot fail.
thread_local std::exception_ptr last_exception;
thread_local const char* last_message = "";

kernjit_status fail(kernjit_status status, const char* message) {
  last_exception = std::current_exception();
  last_message = message;
  return status;
}

kernjit_status guarded(const auto& work) try {
  work();
  return KERNJIT_OK;
} catch (const InputError& error) {
  return fail(KERNJIT_INPUT_ERROR, error.what());
} catch (const std::exception& error) {
  return fail(KERNJIT_ERROR, error.what());
} catch (abi::__forced_unwind&) {
  throw;  // This is how pthread_cancel ends a thread, and stopping it aborts the process.
} catch (...) {
  return fail(KERNJIT_ERROR, "a callback threw an exception");
}

template <class T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw InputError(fmt::format("{} is a null pointer", name));
  return pointer;
}

template <class T>
std::span<const T> items(const T* first, size_t count, size_t most, std::string_view name) {
  if (count > most) throw InputError(fmt::format("there are {} {}: expected at most {}", count, name, most));
  return {count == 0 ? first : required(first, name), count};
}

DimValues values_of(const kernjit_dim* dims, size_t count) {
  DimValues values;
  for (const auto& [name, value] : items(dims, count, kMaxDims, "dims")) {
    if (!values.try_emplace(required(name, "a dimension's name"), value).second)
      throw InputError(fmt::format("the dimension {} is given twice", name));
  }
  return values;
}

auto pass_operand(auto callback, void* context, const OperandInfo& info) {
  const DTypeInfo& dtype = info_of(info.dtype);
  const kernjit_operand operand{info.name.c_str(),
                                {dtype.dlpack_code, static_cast<std::uint8_t>(dtype.bits), 1},
                                static_cast<int>(info.shape.size()),
                                info.shape.data(),
                                info.strides.data(),
                                info.align,
                                static_cast<kernjit_access>(info.access),
                                info.bytes};
  return callback(context, &operand);
}

kernjit_status run_batch(decltype(&Runtime::warmup) batch, Runtime* runtime, const char* json, int jobs,
                         kernjit_report* counts) {
  return guarded([&] {
    if (jobs < 0) throw InputError(fmt::format("jobs is {}: expected 0 or more", jobs));
    const Manifest manifest = Manifest::parse(required(json, "manifest"));
    const BatchReport report = (required(runtime, "runtime")->*batch)(manifest, {jobs});
    if (counts != nullptr) *counts = {report.kernels, report.compiled, report.cached, report.failed};
    const std::string errors = fmt::format("{}", fmt::join(report.errors, "\n"));
    if (!manifest.errors.empty()) throw InputError(errors);
    if (report.failed != 0) throw Error(errors);
  });
}

// Calls launch(arguments, stream, options) with the tensors' device current. Nothing here is on the heap.
kernjit_status on_their_device(const Kernel* kernel, const kernjit_argument* given, size_t count,
                               const kernjit_launch_options* given_options, const auto& launch) {
  return guarded([&] {
    Argument arguments[kMaxOperands];
    dlpack::CommonDevice device;
    for (size_t i = 0; const auto& [name, raw] : items(given, count, kMaxOperands, "arguments")) {
      required(name, "an argument's name");
      const auto tensor = dlpack::tensor_of(name, *required(raw, name));
      if (!tensor) {
        dlpack::refuse_dtype(name, fmt::format("of DLPack's type (code {}, bits {}, lanes {})",
                                               raw->dtype.code, raw->dtype.bits, raw->dtype.lanes));
      }
      device.add(name, *raw);
      arguments[i++] = {name, *tensor};
    }
    const auto [stream, workspace, max_sms, no_overlap] =
        given_options != nullptr ? *given_options : kernjit_launch_options{};
    LaunchOptions options{.max_sms = max_sms, .overlap = no_overlap == 0};
    if (workspace != nullptr) {
      device.add("workspace", *workspace);
      options.workspace = dlpack::data_of(*workspace);
      options.workspace_bytes = dlpack::bytes_of(*workspace);
    }
    const cuda::OnDevice on_device(device.index_for(*required(kernel, "kernel")));
    launch(std::span(arguments, count), static_cast<Stream>(stream), options);
  });
}

}  // namespace
}  // namespace jit

using namespace jit;

const char* kernjit_last_error() { return last_message; }
const char* kernjit_version() { return KERNJIT_VERSION; }

kernjit_status kernjit_spec_parse(const char* json, kernjit_spec** spec) {
  return guarded([&] {
    required(spec, "spec");
    *spec = new kernjit_spec{Spec::parse(required(json, "json"))};
  });
}

void kernjit_spec_free(kernjit_spec* spec) { delete spec; }

kernjit_status kernjit_spec_canonical(const kernjit_spec* spec, const char** json) {
  return guarded([&] { *required(json, "json") = required(spec, "spec")->canonical().c_str(); });
}

kernjit_status kernjit_spec_hash(const kernjit_spec* spec, const char** hash) {
  return guarded([&] { *required(hash, "hash") = required(spec, "spec")->hash().c_str(); });
}

kernjit_status kernjit_spec_operands(const kernjit_spec* spec, const kernjit_dim* dims, size_t dim_count,
                                     kernjit_visitor visit, void* context) {
  return guarded([&] {
    for (const OperandInfo& info : required(spec, "spec")->operands(values_of(dims, dim_count)))
      pass_operand(required(visit, "visit"), context, info);
  });
}

kernjit_status kernjit_runtime_create(const kernjit_options* options, kernjit_runtime** runtime) {
  return guarded([&] {
    required(runtime, "runtime");
    const auto [target, cache_dir, tuning, no_compile] = options != nullptr ? *options : kernjit_options{};
    Options settings = Options::from_environment();
    if (target != nullptr) settings.target = target;
    if (cache_dir != nullptr) settings.cache_dir = cache_dir;
    if (tuning != nullptr) settings.tuning = tuning;
    if (no_compile != 0) settings.no_compile = true;
    *runtime = new kernjit_runtime{Runtime(settings)};
  });
}

void kernjit_runtime_free(kernjit_runtime* runtime) { delete runtime; }

kernjit_status kernjit_precompile(kernjit_runtime* runtime, const char* manifest, int jobs,
                                  kernjit_report* report) {
  return run_batch(&Runtime::precompile, runtime, manifest, jobs, report);
}

kernjit_status kernjit_warmup(kernjit_runtime* runtime, const char* manifest, int jobs,
                              kernjit_report* report) {
  return run_batch(&Runtime::warmup, runtime, manifest, jobs, report);
}

kernjit_status kernjit_get_kernel(kernjit_runtime* runtime, const kernjit_spec* spec,
                                  kernjit_kernel** kernel) {
  return guarded([&] {
    required(kernel, "kernel");
    *kernel = new kernjit_kernel{required(runtime, "runtime")->get_kernel(*required(spec, "spec"))};
  });
}

void kernjit_kernel_free(kernjit_kernel* kernel) { delete kernel; }

kernjit_status kernjit_workspace_bytes(const kernjit_kernel* kernel, const kernjit_dim* dims,
                                       size_t dim_count, size_t* bytes) {
  return guarded([&] {
    *required(bytes, "bytes") = required(kernel, "kernel")->workspace_bytes_for(values_of(dims, dim_count));
  });
}

kernjit_status kernjit_launch(const kernjit_kernel* kernel, const kernjit_argument* arguments, size_t count,
                              const kernjit_launch_options* options) {
  return on_their_device(kernel, arguments, count, options,
                         [&](std::span<const Argument> tensors, Stream stream, const LaunchOptions& how) {
                           kernel->launch(tensors, stream, how);
                         });
}

kernjit_status kernjit_call(const kernjit_kernel* kernel, const kernjit_argument* arguments, size_t count,
                            kernjit_allocator allocate, void* context,
                            const kernjit_launch_options* options) {
  const auto allocator = [&](const OperandInfo& info) {
    return pass_operand(required(allocate, "allocate"), context, info);
  };
  return on_their_device(kernel, arguments, count, options,
                         [&](std::span<const Argument> tensors, Stream stream, const LaunchOptions& how) {
                           call(*kernel, tensors, allocator, stream, how);
                         });
}
