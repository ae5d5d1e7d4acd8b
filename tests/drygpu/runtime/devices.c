/* How many devices there are, which one a thread uses, and what they say of themselves. */
#include "drygpu.h"

__thread int current_device;

static long setting(const char *name, long fallback) {
  const char *text = getenv(name);
  return text ? atol(text) : fallback;
}
static int driver_version(void) { return setting("DRYGPU_DRIVER", CUDA_VERSION); }
const char *broken_part(void) { return getenv("DRYGPU_BROKEN"); }
int64_t capacity(void) { return setting("DRYGPU_MEMORY_MIB", 80 << 10) << 20; }
int capability(void) { return setting("DRYGPU_CAPABILITY", CUDA_MAJOR > 10 ? 80 : 70); }
int device_count(void) {
  int wanted = setting("DRYGPU_DEVICES", 2);
  return wanted < MOST_DEVICES ? wanted : MOST_DEVICES;
}

int cudaGetDeviceCount(int *n) {
  int is_supported = driver_version() / 1000 >= CUDA_MAJOR;
  *n = is_supported ? device_count() : 0;
  return is_supported ? OK : fail(OLD_DRIVER);
}
int cudaGetDevice(int *device) { *device = current_device; return OK; }
int cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(BAD_DEVICE);
  current_device = device;
  return OK;
}
int cudaDeviceCanAccessPeer(int *can, int device, int peer) { *can = 0; return OK; }
int cudaDriverGetVersion(int *v) { *v = driver_version(); return OK; }
int cudaRuntimeGetVersion(int *v) { *v = CUDA_VERSION; return OK; }
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { *low = 0; *high = -5; return OK; }

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  const int known[128] = {
      [1] = 1024, [2] = 1024, [3] = 1024, [4] = 64, [5] = INT32_MAX, [6] = 65535, [7] = 65535,
      [8] = 48 << 10, [10] = 32, [12] = 65536, [16] = 108, [38] = 40 << 20, [39] = 2048,
      [75] = capability() / 10, [76] = capability() % 10, [81] = 164 << 10, [97] = 163 << 10};
  *value = attribute < 128 ? known[attribute] : 0;
  return OK;
}

int cudaGetDeviceProperties(char *prop, int device) {
  const int v13 = CUDA_MAJOR >= 13;
#define PUT(type, offset, attribute) \
  { int value; cudaDeviceGetAttribute(&value, attribute, 0); *(type *)(prop + (offset)) = value; }
  memset(prop, 0, 712);
  strcpy(prop, "drygpu");
  *(size_t *)(prop + 288) = capacity();
  PUT(size_t, 296, 8) PUT(int, 304, 12) PUT(int, 308, 10) PUT(int, 360, 75) PUT(int, 364, 76)
  for (int i = 0; i < 7; i++) PUT(int, 320 + 4 * i, 1 + i)
  PUT(int, v13 ? 384 : 388, 16) PUT(int, v13 ? 596 : 616, 38)
  PUT(int, v13 ? 604 : CUDA_MAJOR > 10 ? 624 : 620, 39)
  if (CUDA_MAJOR > 10) {
    PUT(size_t, v13 ? 624 : 640, 81) PUT(int, v13 ? 632 : 648, 12) PUT(size_t, v13 ? 672 : 696, 97)
    *(int *)(prop + (v13 ? 688 : 712)) = 32;
  }
  return OK;
}
int cudaGetDeviceProperties_v2(char *prop, int device) { return cudaGetDeviceProperties(prop, device); }
