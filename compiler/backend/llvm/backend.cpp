#include "compiler/backend/llvm/backend.hpp"

#include <clang/Basic/Version.h>
#include <clang/CodeGen/CodeGenAction.h>
#include <clang/Frontend/CompilerInstance.h>
#include <clang/Frontend/TextDiagnosticPrinter.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Support/VirtualFileSystem.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <stdexcept>

namespace jit {
namespace {

constexpr const char* kMainFile = "/kernel.cpp";

// Such as "+avx2" and "-avx512f". Sorted, because they end up in cache keys.
std::vector<std::string> host_features() {
  std::vector<std::string> features;
  for (const auto& feature : llvm::sys::getHostCPUFeatures()) {
    features.push_back((feature.getValue() ? "+" : "-") + feature.getKey().str());
  }
  std::ranges::sort(features);
  return features;
}

// All that Clang sees of a file system. It borrows the texts.
auto files_in_memory(const std::string& source, const std::vector<SourceFile>& headers) {
  auto files = llvm::makeIntrusiveRefCnt<llvm::vfs::InMemoryFileSystem>();
  files->addFile(kMainFile, 0, llvm::MemoryBuffer::getMemBuffer(source));
  for (const SourceFile& header : headers) {
    files->addFile("/" + std::string(header.path), 0, llvm::MemoryBuffer::getMemBuffer(header.text));
  }
  return files;
}

class Backend final : public LlvmBackend {
 public:
  Backend() {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    llvm::InitializeNativeTargetAsmParser();
    // Kernels have no static constructors, which is what a platform would run.
    jit_ = checked(llvm::orc::LLJITBuilder().setPlatformSetUp(llvm::orc::setUpInactivePlatform).create());
    // A failed lookup says only that it failed. The cause comes here, and by default goes to stderr.
    jit_->getExecutionSession().setErrorReporter(
        [this](llvm::Error error) { link_log_ += llvm::toString(std::move(error)) + "\n"; });
  }

  std::string version() const override { return "LLVM " CLANG_VERSION_STRING; }

  std::string host() const override { return triple_ + " " + cpu_ + " " + llvm::join(features_, ","); }

  std::string compile(const std::string& source, const std::vector<SourceFile>& headers,
                      const std::vector<std::string>& flags) const override {
    // Flags of the front end (cc1), where -O3 alone does not vectorize. There is no -ffreestanding, which
    // would make sqrtf and memcpy opaque calls. Aliasing is relaxed for a quantize in place.
    std::vector<const char*> arguments = {kMainFile,
                                          "-std=c++20",
                                          "-O3",
                                          "-vectorize-loops",
                                          "-vectorize-slp",
                                          "-fno-rtti",
                                          "-relaxed-aliasing",
                                          "-nostdsysteminc",
                                          "-nobuiltininc",
                                          "-I/",
                                          "-pic-level",
                                          "2"};
    arguments.insert(arguments.end(), {"-triple", triple_.c_str(), "-target-cpu", cpu_.c_str()});
    for (const std::string& feature : features_)
      arguments.insert(arguments.end(), {"-target-feature", feature.c_str()});
    for (const std::string& flag : flags) arguments.push_back(flag.c_str());

    std::string log;
    llvm::raw_string_ostream log_stream(log);
    const auto log_options = llvm::makeIntrusiveRefCnt<clang::DiagnosticOptions>();
    clang::TextDiagnosticPrinter printer(log_stream, log_options.get());
    llvm::SmallString<0> object;

    // Diagnostics are set up twice: flags such as -Werror count only once they have been parsed.
    clang::CompilerInstance clang;
    clang.createDiagnostics(&printer, /*ShouldOwnClient=*/false);
    if (!clang::CompilerInvocation::CreateFromArgs(clang.getInvocation(), arguments,
                                                   clang.getDiagnostics())) {
      throw std::runtime_error(log);
    }
    clang.createDiagnostics(&printer, /*ShouldOwnClient=*/false);
    clang.setVerboseOutputStream(log_stream);
    clang.createFileManager(files_in_memory(source, headers));
    clang.setOutputStream(std::make_unique<llvm::raw_svector_ostream>(object));

    clang::EmitObjAction action;
    if (!clang.ExecuteAction(action)) throw std::runtime_error(log);
    return std::string(object);
  }

  std::vector<void*> load(std::string_view object, const std::vector<std::string>& symbols) const override {
    const std::scoped_lock lock(link_mutex_);
    link_log_.clear();
    // Each object is a library of its own, since kernels share names. What it lacks comes from the process.
    const std::string name = "kernel" + std::to_string(libraries_++);
    llvm::orc::JITDylib& library = checked(jit_->createJITDylib(name));
    check(jit_->addObjectFile(library, llvm::MemoryBuffer::getMemBufferCopy(object, name)));

    std::vector<void*> addresses;
    addresses.reserve(symbols.size());
    for (const std::string& symbol : symbols) {
      addresses.push_back(checked(jit_->lookup(library, symbol)).toPtr<void*>());
    }
    return addresses;
  }

 private:
  void check(llvm::Error error) const {
    if (error) throw std::runtime_error(link_log_ + llvm::toString(std::move(error)));
  }

  template <typename T>
  T checked(llvm::Expected<T> result) const {
    check(result.takeError());
    return std::forward<T>(*result);
  }

  std::string triple_ = llvm::sys::getProcessTriple();
  std::string cpu_ = llvm::sys::getHostCPUName().str();
  std::vector<std::string> features_ = host_features();
  std::unique_ptr<llvm::orc::LLJIT> jit_;
  mutable std::mutex link_mutex_;  // Guards the two below.
  mutable std::string link_log_;
  mutable std::size_t libraries_ = 0;
};

}  // namespace
}  // namespace jit

extern "C" const jit::LlvmBackend* kernjit_llvm_backend() {
  // Never destroyed: other threads may still be running its code while the process exits.
  static const auto* const backend = new jit::Backend;
  return backend;
}
