/* A stand-in for the CUDA runtime, preloaded under an unmodified CUDA build of PyTorch.
 *
 * Kernels are never executed. Each launch is checked against the limits that every CUDA
 * device has, memory is accounted against a fixed capacity, and waits are counted.
 * "Device" memory is untouched host memory, so huge tensors cost nothing.
 *
 * CUDA_MAJOR (10 to 13) selects the layouts and signatures that differ between releases.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  OK = 0, BAD_VALUE = 1, NO_MEMORY = 2, BAD_CONFIG = 9, OLD_DRIVER = 35, BAD_DEVICE = 101, BAD_STATE = 401,
  NOT_READY = 600, ASSERT = 710, IN_CAPTURE = 900, CAPTURE_INVALIDATED = 901, CAPTURE_MERGE = 902,
  CAPTURE_UNMATCHED = 903, CAPTURE_UNJOINED = 904, CAPTURE_ISOLATION = 905, CAPTURE_IMPLICIT = 906,
  CAPTURED_EVENT = 907, CAPTURE_WRONG_THREAD = 908, UNKNOWN = 999,
};
enum { PAGE = 4096, MOST_DEVICES = 8, MOST_STREAMS = 4096, MOST_BRANCHES = 64 };

/* Mirrored field for field by State in controls.py. */
typedef struct {
  int64_t launches, blocks, refused, stream_waits, event_waits;
  int64_t poisoned;  /* one bit for each device whose context is lost */
  int64_t capturing; /* set by controls.capturing(), not by a real capture */
  int64_t keeps_up;  /* set by controls.lagging(False) */
  char last_refused[1024];
} State;
extern State drygpu_state;
#define COUNT(field, n) __atomic_add_fetch(&drygpu_state.field, n, __ATOMIC_RELAXED)

/* A stream's work, or a node of a graph. */
typedef struct Work Work;
typedef struct Capture Capture;

/* For each stream of a capture, how many of that stream's nodes come before this point. */
typedef struct { int nodes[MOST_BRANCHES]; } Progress;

/* Tickets number all work in the order in which the host issued it. */
typedef struct {
  int device, polls;
  int64_t issued, finished;
  Work *first, *last;
  Capture *capture;
  int branch; /* its index among the streams of the capture */
  Progress progress;
} Stream;

typedef struct {
  Stream *stream; /* where it was last recorded outside a capture */
  int64_t ticket;
  Capture *capture;
  Progress progress;
} Event;

typedef struct Node {
  struct Node *next;
  enum { KERNEL, COPY, FILL, FAILED_ASSERT, PYTHON_STEP } type;
  void *to;
  const void *from;
  size_t size;
  int detail; /* a copy's direction, a fill's byte, or a step's number */
} Node;

int cudaDeviceGetAttribute(int *value, int attribute, int device);
int cudaDriverGetVersion(int *version);
int cudaGetLastError(void);
int cudaStreamSynchronize(void *handle);
const char *cudaGetErrorString(int code);

/* The library is preloaded, so a helper that it exported would replace any other library's function of that name. */
#pragma GCC visibility push(hidden)

/* errors.c */
int fail(int code);
int is_lost(int device);
int health(int device);

/* devices.c */
extern __thread int current_device;
int device_count(void);
int64_t capacity(void);
int capability(void);
const char *broken_part(void);

/* memory.c */
int64_t free_memory(void);

/* queues.c. LOCKED holds the one lock until the end of the scope; the functions below expect it. */
pthread_mutex_t *take_lock(void);
void release_lock(pthread_mutex_t **held);
#define LOCKED pthread_mutex_t *held __attribute__((cleanup(release_lock))) = take_lock()
Stream *stream_of(void *handle);
int is_default(const Stream *stream);
int submit(Stream *stream, Node node);
void queue_download(Stream *stream, void *to, const void *from, size_t size);
void finish_stream(Stream *stream);
void finish_device(int device);

/* memory.c */
void run_copy(Stream *stream, const Node *copy);
void run_fill(const Node *fill);

/* capture.c. Each `refuse_` returns OK, or invalidates the captures that forbid the call and returns the error. */
int refuse_unsafe_call(void);
int refuse_wait_for_stream(Stream *stream);
int refuse_wait_for_event(Event *event);
int refuse_wait_for_device(int device);
int is_captured(const Event *event);
int capture_node(Stream *stream, Node node);
int capture_event(Stream *stream, Event *event);
int capture_dependency(Stream *stream, Event *event);
void abandon_captures(void);

#pragma GCC visibility pop
