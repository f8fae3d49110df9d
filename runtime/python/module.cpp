// kernjit._native. Its types are declared in kernjit/_native.pyi.

#include <cxxabi.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <thread>
#include <utility>

#include <jit/version.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <jit/ops.hpp>
#include <jit/runtime.hpp>

#include "compiler/spec/undisturbed.hpp"
#include "runtime/launch/device.hpp"
#include "runtime/python/checkpoint.hpp"
#include "runtime/python/launch.hpp"
#include "runtime/python/shapes.hpp"
#include "runtime/python/torch.hpp"

namespace jit::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

class GilRelease {
 public:
  GilRelease() = default;
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  // Before 3.14, Python ends a daemon thread that asks for the GIL at shutdown by unwinding it, which C++
  // answers with an abort. It sleeps instead, as in later releases.
  ~GilRelease() try { PyEval_RestoreThread(state_); } catch (abi::__forced_unwind&) {
    while (true) ::pause();
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

using Batch = BatchReport (Runtime::*)(const Manifest&, const BatchOptions&);

struct Progress {
  std::atomic<size_t> done = 0;
  std::atomic<size_t> total = 0;
  std::atomic<bool> abandoned = false;
};

bool ends_soon(const std::future<BatchReport>& report) {
  const GilRelease released;
  return report.wait_for(std::chrono::milliseconds(20)) == std::future_status::ready;
}

// On a thread of its own, so that this one can call `show` and raise a KeyboardInterrupt at once. The
// compiles that have begun by then still end, and go into the cache.
BatchReport run_batch(Batch batch, const Runtime& runtime, std::string manifest, int jobs,
                      const nb::object& show, CUcontext context) {
  const auto progress = std::make_shared<Progress>();
  std::packaged_task<BatchReport()> task([=, runtime = runtime, manifest = std::move(manifest)]() mutable {
    const auto go_on = [&](size_t done, size_t total) {
      if (progress->abandoned) throw Error("interrupted");
      progress->total = total;
      progress->done = done;
    };
    if (context != nullptr) KJ_CUDA(cuCtxSetCurrent, context);
    return (runtime.*batch)(Manifest::parse(manifest), {jobs, go_on});
  });
  std::future<BatchReport> report = task.get_future();
  std::thread(std::move(task)).detach();
  try {
    for (size_t shown = 0; PyErr_CheckSignals() == 0;) {
      const bool ended = ends_soon(report);
      const size_t done = progress->done;
      if (std::exchange(shown, done) != done && !show.is_none()) show(done, progress->total.load());
      if (ended) return report.get();
    }
    throw nb::python_error();
  } catch (const nb::python_error&) {
    progress->abandoned = true;
    throw;
  }
}

// A __repr__ that gives the class's name and these attributes, which spaces separate.
auto showing(const char* attributes) {
  return [attributes](nb::handle self) {
    nb::list fields;
    for (const nb::handle name : nb::str(attributes).attr("split")())
      fields.append(nb::str("{}={!r}").format(name, self.attr(name)));
    return nb::str("{}({})").format(self.type().attr("__name__"), nb::str(", ").attr("join")(fields));
  };
}

void bind_results(nb::module_& module) {
  nb::class_<OperandInfo>(module, "Operand")
      .def("__repr__", showing("name dtype shape strides align access"))
      .def_ro("name", &OperandInfo::name)
      .def_prop_ro("dtype", [](const OperandInfo& self) { return name_of(self.dtype); })
      .def_ro("shape", &OperandInfo::shape)
      .def_ro("strides", &OperandInfo::strides)
      .def_ro("align", &OperandInfo::align)
      .def_prop_ro("access", [](const OperandInfo& self) {
        return self.access == Access::read ? "read" : self.access == Access::write ? "write" : "update";
      });
  nb::class_<Counters>(module, "Counters")
      .def("__repr__", showing("hits misses compiles compile_seconds"))
      .def_ro("hits", &Counters::hits)
      .def_ro("misses", &Counters::misses)
      .def_ro("compiles", &Counters::compiles)
      .def_ro("compile_seconds", &Counters::compile_seconds);
  nb::class_<BatchReport>(module, "Report")
      .def("__repr__", showing("kernels compiled cached failed errors"))
      .def_ro("kernels", &BatchReport::kernels)
      .def_ro("compiled", &BatchReport::compiled)
      .def_ro("cached", &BatchReport::cached)
      .def_ro("failed", &BatchReport::failed)
      .def_ro("errors", &BatchReport::errors);
}

DimValues values_in(const nb::kwargs& dims) {
  DimValues values;
  if (!nb::try_cast(dims, values)) throw InputError("each dimension's value must be an integer");
  return values;
}

void bind_kernel(nb::module_& module) {
  nb::class_<Kernel>(module, "Kernel")
      .def("__repr__", showing("target spec"))
      // Its arguments have no names, which an input could have too.
      .def("__call__",
           [](const Kernel& self, const nb::kwargs& keywords) { launch(self, nb::none(), keywords); })
      .def("__call__", [](const Kernel& self, const nb::dict& operands,
                          const nb::kwargs& keywords) { launch(self, operands, keywords); })
      .def("operands",
           [](const Kernel& self, const nb::kwargs& dims) { return self.operands(values_in(dims)); })
      .def("workspace_bytes_for",
           [](const Kernel& self, const nb::kwargs& dims) {
             return self.workspace_bytes_for(values_in(dims));
           })
      .def_prop_ro("spec", [](const Kernel& self) { return self.spec().canonical(); })
      .def_prop_ro("hash", [](const Kernel& self) { return self.spec().hash(); })
      .def_prop_ro("target", &Kernel::target)
      .def_prop_ro("workspace_bytes", &Kernel::workspace_bytes);
}

void bind_runtime(nb::module_& module) {
  nb::class_<Runtime>(module, "Runtime")
      .def(
          "__init__",
          [](Runtime* self, const std::string& target, const std::optional<std::string>& tuning) {
            Options options = Options::from_environment();
            options.target = target;
            if (tuning) options.tuning = *tuning;
            new (self) Runtime(options);
          },
          "target"_a, "tuning"_a.none())
      .def("counters", &Runtime::counters)
      .def(
          "get_kernel",
          [](Runtime& self, std::string_view spec, int device) {
            const cuda::OnDevice on_device(device);
            return self.get_kernel(spec);
          },
          "spec"_a, "device"_a = -1, nb::call_guard<GilRelease>())
      .def(
          "precompile",
          [](const Runtime& self, std::string manifest, int jobs, const nb::object& progress) {
            return run_batch(&Runtime::precompile, self, std::move(manifest), jobs, progress, nullptr);
          },
          "manifest"_a, "jobs"_a, "progress"_a = nb::none())
      .def(
          "warmup",
          [](const Runtime& self, std::string manifest, int jobs, const nb::object& progress) {
            return run_batch(&Runtime::warmup, self, std::move(manifest), jobs, progress,
                             self.target() == "cpu" ? nullptr : cuda::current_context());
          },
          "manifest"_a, "jobs"_a, "progress"_a = nb::none());
}

}  // namespace
}  // namespace jit::python

NB_MODULE(_native, module) {
  using namespace jit;
  using namespace jit::python;

  nb::set_leak_warnings(false);  // PyTorch keeps its custom ops alive past exit, and so our kernels.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const InputError& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    }
  });
  // A daemon thread that compiles for a launch then stops before it asks for the GIL again.
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(prepare_for_exit));
  // A later translator is asked first.
  const nb::exception<NotInMemory> not_in_memory(module, "NotInMemory", PyExc_ValueError);
  bind_results(module);
  bind_kernel(module);
  bind_runtime(module);
  bind_shapes(module);
  bind_checkpoint(module);
  module.attr("version") = KERNJIT_VERSION;
  module.attr("packing_version") = kPackingVersion;
  module.def("launch_checked", &launch_checked, "kernel"_a, "tensors"_a, "workspace"_a.none(),
             "overlap"_a = true);
  module.def("signature", &signature, "tensors"_a);
  nb::dict torch_names;
  for (const DTypeInfo& info : kDTypes) torch_names[nb::cast(info.name)] = info.torch_name;
  module.attr("torch_names") = torch_names;
  module.def("canonical", [](std::string_view spec) { return Spec::parse(spec).canonical(); }, "spec"_a);
  module.def(
      "device_target",
      [](int device) { return name_of(cuda::target_of(device < 0 ? cuda::current_device() : device)); },
      "device"_a = -1);
}
