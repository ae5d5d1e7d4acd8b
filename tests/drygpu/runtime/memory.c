/* Device memory, pinned memory, and the copies between them. */
#include "drygpu.h"

#include <sys/mman.h>

enum { DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3 };
enum { LARGEST_COPY = 1 << 28, LARGEST_DEVICE_COPY = 1 << 22 }; /* larger ones are skipped, to touch no memory */

/* Device memory */

typedef struct { size_t size; int device; } Header; /* in the page before each block */
static int64_t allocated[MOST_DEVICES];

int64_t free_memory(void) { return capacity() > allocated[current_device] ? capacity() - allocated[current_device] : 0; }

int cudaMalloc(char **pointer, size_t size) {
  LOCKED;
  int refusal = health(current_device) ?: refuse_unsafe_call();
  if (refusal) return refusal;
  if (size > (size_t)free_memory()) return fail(NO_MEMORY);
  char *base = mmap(0, size + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) return fail(NO_MEMORY);
  *(Header *)base = (Header){size, current_device};
  *pointer = base + PAGE;
  allocated[current_device] += size;
  return OK;
}

int cudaFree(char *pointer) {
  if (!pointer) return OK;
  LOCKED;
  int refusal = refuse_unsafe_call();
  if (refusal) return refusal;
  Header header = *(Header *)(pointer - PAGE);
  allocated[header.device] -= header.size;
  munmap(pointer - PAGE, header.size + PAGE);
  return OK;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
  *total = capacity();
  *available = free_memory();
  return health(current_device);
}

/* The driver's virtual memory, on which `expandable_segments` is built. A reserved range is usable at once. */

int cuMemAddressReserve(char **pointer, size_t size, size_t alignment, char *wanted, uint64_t flags) {
  *pointer = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *pointer == MAP_FAILED ? NO_MEMORY : OK;
}
int cuMemAddressFree(char *pointer, size_t size) { return munmap(pointer, size) ? BAD_VALUE : OK; }

int cuMemCreate(Header **handle, size_t size, const void *properties, uint64_t flags) {
  LOCKED;
  if ((int64_t)size > free_memory()) return NO_MEMORY;
  *handle = malloc(sizeof **handle);
  **handle = (Header){size, current_device};
  allocated[current_device] += size;
  return OK;
}
int cuMemRelease(Header *handle) {
  LOCKED;
  allocated[handle->device] -= handle->size;
  free(handle);
  return OK;
}
int cuMemMap(void) { return OK; }
int cuMemUnmap(void) { return OK; }
int cuMemSetAccess(void) { return OK; }

/* Pinned memory */

typedef struct Pinned { struct Pinned *next; char *start; size_t size; } Pinned;
static Pinned *pinned;

int cudaHostRegister(char *pointer, size_t size, unsigned flags) {
  LOCKED;
  int refusal = health(current_device) ?: refuse_unsafe_call();
  if (refusal) return refusal;
  Pinned *block = malloc(sizeof *block);
  *block = (Pinned){pinned, pointer, size};
  pinned = block;
  return OK;
}

int cudaHostUnregister(char *pointer) {
  LOCKED;
  int refusal = refuse_unsafe_call();
  if (refusal) return refusal;
  /* Its owner is about to free it, so no copy to it may stay queued. */
  for (int device = 0; device < MOST_DEVICES; device++) finish_device(device);
  for (Pinned *block = pinned; block; block = block->next)
    if (block->start == pointer) block->size = 0;
  return OK;
}

/* Never freed: PyTorch caches pinned blocks anyway. */
int cudaHostAlloc(char **pointer, size_t size, unsigned flags) {
  char *start;
  if (posix_memalign((void **)&start, PAGE, size ? size : 1)) return fail(NO_MEMORY);
  int refusal = cudaHostRegister(start, size, flags);
  if (refusal) {
    free(start);
    return refusal;
  }
  if (size <= LARGEST_COPY) memset(start, 0, size);
  *pointer = start;
  return OK;
}
int cudaMallocHost(char **pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }
int cudaFreeHost(void *pointer) {
  LOCKED;
  return refuse_unsafe_call();
}

static int is_pinned(const char *pointer) {
  for (Pinned *block = pinned; block; block = block->next)
    if (pointer >= block->start && pointer < block->start + block->size) return 1;
  return 0;
}

int cudaPointerGetAttributes(int *attributes, const char *pointer) {
  LOCKED;
  attributes[0] = attributes[1] = 0;
  attributes[CUDA_MAJOR > 10 ? 0 : 1] = is_pinned(pointer);
  return OK;
}

/* Copies and fills */

void run_copy(Stream *stream, const Node *copy) {
  int direction = copy->detail;
  if (copy->size > (direction == DEVICE_TO_DEVICE ? LARGEST_DEVICE_COPY : LARGEST_COPY)) return;
  int arrives_at_once = drygpu_state.keeps_up && !stream->first;
  if (direction == DEVICE_TO_HOST && !arrives_at_once) {
    queue_download(stream, copy->to, copy->from, copy->size);
    if (!is_pinned(copy->to)) finish_stream(stream); /* CUDA returns from such a copy only when it is complete */
  } else {
    memmove(copy->to, copy->from, copy->size);
  }
}

void run_fill(const Node *fill) {
  if (fill->size <= LARGEST_COPY) memset(fill->to, fill->detail, fill->size);
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction, void *stream) {
  LOCKED;
  return submit(stream_of(stream), (Node){.type = COPY, .to = to, .from = from, .size = size, .detail = direction});
}
int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size, void *stream) {
  return cudaMemcpyAsync(to, from, size, DEVICE_TO_DEVICE, stream);
}
int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
  return cudaMemcpyAsync(to, from, size, direction, NULL) ?: cudaStreamSynchronize(NULL);
}

int cudaMemsetAsync(void *to, int byte, size_t size, void *stream) {
  LOCKED;
  return submit(stream_of(stream), (Node){.type = FILL, .to = to, .size = size, .detail = byte});
}
int cudaMemset(void *to, int byte, size_t size) { return cudaMemsetAsync(to, byte, size, NULL); }
