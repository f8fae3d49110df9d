/* Quantizes two rows from C, on the cpu target so that it runs anywhere. On a GPU, leave the target out, and
 * give the tensors the device kDLCUDA. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jit/c_api.h>

static void check(kernjit_status status) {
  if (status == KERNJIT_OK) return;
  fprintf(stderr, "%s\n", kernjit_last_error());
  exit(1);
}

typedef struct {
  uint8_t* q;
  float* scale;
} Results;

/* This spec has two outputs and no workspace. malloc aligns to the 16 bytes that it asks for. */
static void* allocate(void* context, const kernjit_operand* operand) {
  Results* results = context;
  if (strcmp(operand->name, "q") == 0) return results->q = malloc(operand->bytes);
  return results->scale = malloc(operand->bytes);
}

int main(void) {
  const char* json =
      "{\"op\": \"quantize\", \"x\": {\"dtype\": \"f32\", \"shape\": [\"M\", 4]}, \"recipe\": "
      "\"fbgemm_row\"}";
  const kernjit_options options = {.target = "cpu"};
  kernjit_runtime* runtime;
  kernjit_spec* spec;
  kernjit_kernel* kernel;
  check(kernjit_runtime_create(&options, &runtime));
  check(kernjit_warmup(runtime, json, 0, NULL));
  check(kernjit_spec_parse(json, &spec));
  check(kernjit_get_kernel(runtime, spec, &kernel));

  _Alignas(16) float values[2][4] = {{112, -224, 448, 0}, {896, 448, 0, 0}};
  int64_t shape[] = {2, 4};
  const DLTensor x = {
      .data = values, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  const kernjit_argument arguments[] = {{"x", &x}};
  Results results = {0};
  check(kernjit_call(kernel, arguments, 1, allocate, &results, NULL));

  printf("kernjit %s\n", kernjit_version());
  for (int row = 0; row < 2; ++row) {
    const uint8_t* q = results.q + 4 * row;
    printf("scale %g, codes %02x %02x %02x %02x\n", results.scale[row], q[0], q[1], q[2], q[3]);
  }
  free(results.q);
  free(results.scale);
  kernjit_kernel_free(kernel);
  kernjit_spec_free(spec);
  kernjit_runtime_free(runtime);
}
