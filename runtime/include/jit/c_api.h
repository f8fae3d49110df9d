/* kernjit for C, and for languages that call C. It needs C99, and DLPack's header in version 0.6 or later.
 *
 * A function that can fail returns a status, and writes its results only if it succeeds. No exception leaves
 * it. Handles are thread-safe, and each stays valid after the others are freed. */
#ifndef KERNJIT_C_API_H
#define KERNJIT_C_API_H

#include <stddef.h> /* NOLINT(modernize-deprecated-headers) */
#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

#include <dlpack/dlpack.h>
#include <jit/version.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  KERNJIT_OK = 0,
  KERNJIT_ERROR = 1,      /* The host failed: no driver, no compiler, no memory, a failed CUDA call. */
  KERNJIT_INPUT_ERROR = 2 /* The caller has to correct a spec, a setting or an argument. */
} kernjit_status;

/* The message of this thread's last failure. It lasts until the thread's next failure. */
const char* kernjit_last_error(void);
/* Of the library that is loaded. KERNJIT_VERSION is that of the headers. */
const char* kernjit_version(void);

/* Specs */

typedef struct kernjit_spec kernjit_spec;

/* The value of a named dimension or stride. */
typedef struct {
  const char* name;
  int64_t value;
} kernjit_dim;

typedef enum { KERNJIT_READ, KERNJIT_WRITE, KERNJIT_UPDATE } kernjit_access;

/* What to allocate for an operand. Its pointers last until the callback that gets it returns. */
typedef struct {
  const char* name;
  DLDataType dtype; /* e4m3 has the code 10 and e5m2 the code 12, as in DLPack 1.1. */
  int ndim;
  const int64_t* shape;
  const int64_t* strides; /* In elements. */
  int align;
  kernjit_access access;
  size_t bytes;
} kernjit_operand;

typedef void (*kernjit_visitor)(void* context, const kernjit_operand* operand);

kernjit_status kernjit_spec_parse(const char* json, kernjit_spec** spec);
void kernjit_spec_free(kernjit_spec* spec);
/* These two texts last as long as the spec. */
kernjit_status kernjit_spec_canonical(const kernjit_spec* spec, const char** json);
kernjit_status kernjit_spec_hash(const kernjit_spec* spec, const char** hash);
/* Calls `visit` for each operand. `dims` gives every name its value. */
kernjit_status kernjit_spec_operands(const kernjit_spec* spec, const kernjit_dim* dims, size_t dim_count,
                                     kernjit_visitor visit, void* context);

/* Runtimes */

typedef struct kernjit_runtime kernjit_runtime;

/* A field that is null or 0 leaves its setting to the KERNJIT_* variables, as all other settings are. */
typedef struct {
  const char* target; /* "cpu", "sm_89", "sm_90a", "sm_100" or "sm_120". Null is the current GPU's. */
  const char* cache_dir;
  const char* tuning;
  int no_compile;
} kernjit_options;

/* Counts of distinct variants. */
typedef struct {
  size_t kernels, compiled, cached, failed;
} kernjit_report;

/* `options` may be null. */
kernjit_status kernjit_runtime_create(const kernjit_options* options, kernjit_runtime** runtime);
void kernjit_runtime_free(kernjit_runtime* runtime);

/* Each takes the JSON of a manifest or of one spec, and works on `jobs` threads; 0 is one for each core. They
 * go on after a kernel has failed, and then return an error with a line for each. `report` may be null, and
 * is written in that case too. */
kernjit_status kernjit_precompile(kernjit_runtime* runtime, const char* manifest, int jobs,
                                  kernjit_report* report);
kernjit_status kernjit_warmup(kernjit_runtime* runtime, const char* manifest, int jobs,
                              kernjit_report* report);

/* Kernels */

typedef struct kernjit_kernel kernjit_kernel;

/* The tensors of a launch are all on one device: kDLCUDA, or kDLCPU for the cpu target. */
typedef struct {
  const char* name;
  const DLTensor* tensor;
} kernjit_argument;

/* Zeros are the defaults. */
typedef struct {
  void* stream;              /* A cudaStream_t or a CUstream of the tensors' device. */
  const DLTensor* workspace; /* Of rank 1 and any dtype, aligned to 16 bytes. */
  int max_sms;
  int no_overlap;
} kernjit_launch_options;

/* Returns `operand->bytes` on the tensors' device, aligned to `operand->align`, or null if it cannot. */
typedef void* (*kernjit_allocator)(void* context, const kernjit_operand* operand);

kernjit_status kernjit_get_kernel(kernjit_runtime* runtime, const kernjit_spec* spec,
                                  kernjit_kernel** kernel);
void kernjit_kernel_free(kernjit_kernel* kernel);
kernjit_status kernjit_workspace_bytes(const kernjit_kernel* kernel, const kernjit_dim* dims,
                                       size_t dim_count, size_t* bytes);

/* Checks the tensors against the spec, and enqueues the kernel on their device. `options` may be null. */
kernjit_status kernjit_launch(const kernjit_kernel* kernel, const kernjit_argument* arguments, size_t count,
                              const kernjit_launch_options* options);
/* The same, but `allocate` supplies each output that is not passed, and a "workspace" if one is lacking. That
 * memory stays the caller's, also after a failure. */
kernjit_status kernjit_call(const kernjit_kernel* kernel, const kernjit_argument* arguments, size_t count,
                            kernjit_allocator allocate, void* context, const kernjit_launch_options* options);

#ifdef __cplusplus
}
#endif

#endif
