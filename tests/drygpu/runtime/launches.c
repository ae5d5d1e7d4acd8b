/* Kernel launches: checked against the limits of every CUDA device, counted, and never run. */
#include "drygpu.h"

typedef struct { unsigned x, y, z; } dim3;
typedef struct { dim3 grid, block; size_t shared; void *stream; } Configuration; /* as cudaLaunchConfig_t begins */

static struct { const void *kernel; const char *name; } *names;
static size_t name_count;
void **__cudaRegisterFatBinary(void *binary) { static void *handle; return &handle; }
void __cudaRegisterFunction(void **binary, const void *kernel, char *device_function, const char *name) {
  if (name_count % PAGE == 0) names = realloc(names, (name_count + PAGE) * sizeof *names);
  names[name_count].kernel = kernel;
  names[name_count++].name = name;
}
static const char *name_of(const void *kernel) {
  for (size_t i = 0; i < name_count; i++)
    if (names[i].kernel == kernel) return names[i].name;
  return "?";
}

static __thread Configuration pushed;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pushed = (Configuration){grid, block, shared, stream};
  return OK;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
  return OK;
}

static int within(dim3 d, unsigned x, unsigned y, unsigned z) {
  return d.x && d.y && d.z && d.x <= x && d.y <= y && d.z <= z;
}
int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream) {
  LOCKED;
  COUNT(launches, 1);
  if (broken_part() && strstr(name_of(kernel), broken_part())) return fail(BAD_VALUE);
  if (within(grid, INT32_MAX, 65535, 65535) && within(block, 1024, 1024, 64) && block.x * block.y * block.z <= 1024) {
    COUNT(blocks, (int64_t)grid.x * grid.y * grid.z);
    return submit(stream_of(stream), (Node){.type = KERNEL});
  }
  COUNT(refused, 1);
  snprintf(drygpu_state.last_refused, sizeof drygpu_state.last_refused, "grid (%u, %u, %u) block (%u, %u, %u) %s",
           grid.x, grid.y, grid.z, block.x, block.y, block.z, name_of(kernel));
  return fail(CUDA_MAJOR >= 13 ? BAD_VALUE : BAD_CONFIG);
}
int __cudaGetKernel(const void **handle, const void *kernel) { *handle = kernel; return OK; }
int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
int cudaLaunchKernelExC(const Configuration *launch, const void *kernel, void **arguments) {
  return cudaLaunchKernel(kernel, launch->grid, launch->block, arguments, launch->shared, launch->stream);
}
int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **arguments) {
  return cudaLaunchKernel(kernel, (dim3){gx, gy, gz}, (dim3){bx, by, bz}, arguments, shared, stream);
}
int drygpu_launch(const void *kernel, dim3 grid, dim3 block) {
  return cudaLaunchKernel(kernel, grid, block, NULL, 0, NULL);
}

int cudaFuncGetAttributes(int *attributes, const void *kernel) {
  memset(attributes, 0, 56);
  attributes[6] = 1024, attributes[7] = 32, attributes[8] = attributes[9] = capability();
  return OK;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { *blocks = 2; return OK; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return OK; }
