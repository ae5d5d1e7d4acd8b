/* The few driver and library calls whose answers PyTorch reads. build.py adds the rest as no-ops. */
#include "drygpu.h"

#include <dlfcn.h>

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return OK; }
int cuInit(unsigned flags) { return OK; }
int cuDriverGetVersion(int *v) { return cudaDriverGetVersion(v); }
int cuDeviceGetCount(int *n) { *n = device_count(); return OK; }
int cuDeviceGet(int *device, int index) { *device = index; return OK; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "drygpu"); return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return cudaDeviceGetAttribute(value, attribute, device); }
int cuCtxGetCurrent(void **context) { *context = &drygpu_state; return OK; }
int cuGetErrorString(int code, const char **text) { *text = cudaGetErrorString(code); return OK; }
static int succeed(void) { return OK; }
int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *found) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
  if (found) *found = OK;
  return OK;
}
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *found) {
  return cudaGetDriverEntryPoint(name, function, flags, found);
}

/* The status of a cuBLAS or cuSOLVER call: EXECUTION_FAILED and INTERNAL_ERROR respectively when it fails. */
int drygpu_library_status(const char *name) {
  const char *routine = strcmp(name, "cublasLtMatmul") ? name : "cublasLtMatmul gemm"; /* torch's route varies */
  if (!is_lost(current_device) && !(broken_part() && strcasestr(routine, broken_part()))) return OK;
  return strncmp(name, "cublas", 6) ? 7 : 13;
}
#define STATUS drygpu_library_status(__func__)
typedef void *Any;
enum { CUBLAS_NOT_INITIALIZED = 1, MEMORY_OF_A_HANDLE = 8 << 20 };
int cublasCreate_v2(Any *handle) {
  *handle = malloc(1);
  return free_memory() < MEMORY_OF_A_HANDLE ? CUBLAS_NOT_INITIALIZED : STATUS;
}
int cublasLtCreate(Any *handle) { *handle = malloc(1); return STATUS; }
int cusolverDnCreate(Any *handle) { *handle = malloc(1); return STATUS; }
int cublasLtMatmulAlgoGetHeuristic(Any handle, Any op, Any a, Any b, Any c, Any d, Any preference, int wanted,
                                   Any results, int *found) { *found = 1; return OK; }
#define LU(T) \
  int cusolverDn##T##getrf_bufferSize(Any handle, int m, int n, Any a, int lda, int *size) { *size = 1; return OK; } \
  int cusolverDn##T##getrf(Any handle, int m, int n, Any a, int lda, Any work, Any pivots, int *info) { \
    *info = 0; return STATUS; } \
  int cublas##T##getrfBatched(Any handle, int n, Any a, int lda, Any pivots, int *info, int batch) { \
    memset(info, 0, batch * sizeof *info); return STATUS; }
LU(S) LU(D) LU(C) LU(Z)
#define WORKSPACE(name, ...) \
  int cusolverDnX##name##_bufferSize(__VA_ARGS__, size_t *on_device, size_t *on_host) { *on_device = *on_host = 1; return OK; }
WORKSPACE(potrf, Any h, Any params, int uplo, int64_t n, int type, Any a, int64_t lda, int compute)
WORKSPACE(syevd, Any h, Any params, int job, int uplo, int64_t n, int type, Any a, int64_t lda, int w_type, Any w, int compute)
WORKSPACE(syevBatched, Any h, Any params, int job, int uplo, int64_t n, int type, Any a, int64_t lda, int w_type, Any w, int compute)
#define JACOBI(name) \
  int cusolverDn##name##_bufferSize(Any h, int job, int uplo, int n, Any a, int lda, Any w, int *size) { *size = 1; return OK; }
JACOBI(Ssyevj) JACOBI(Dsyevj) JACOBI(SsyevjBatched) JACOBI(DsyevjBatched)
