/* Stream capture and graphs. The rules are those that cuda_runtime_api.h and driver_types.h describe. */
#include "drygpu.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { NOT_CAPTURING, ACTIVE, INVALIDATED };

/* It is also the graph and the executable graph that it becomes. It is never freed, because events point to it. */
struct Capture {
  Capture *next_open;
  unsigned long long id;
  int status, mode;
  pthread_t thread;
  Stream *branches[MOST_BRANCHES]; /* the stream that began it, then those that were forked from it */
  int branch_count;
  Node *first, *last;
};

static Capture *open_captures;
static __thread int thread_mode = GLOBAL;

static int is_this_threads(const Capture *capture) { return pthread_equal(capture->thread, pthread_self()); }
static int validity(const Capture *capture) { return capture->status == INVALIDATED ? fail(CAPTURE_INVALIDATED) : OK; }
static int invalidate(Capture *capture, int code) {
  capture->status = INVALIDATED;
  return fail(code);
}
int is_captured(const Event *event) { return event->capture && event->capture->status != NOT_CAPTURING; }

/* What a capture forbids */

int cudaThreadExchangeStreamCaptureMode(int *mode) {
  int previous = thread_mode;
  thread_mode = *mode;
  *mode = previous;
  return OK;
}

static int forbids_unsafe_calls(const Capture *capture) {
  if (thread_mode == RELAXED || capture->mode == RELAXED) return 0;
  return is_this_threads(capture) || (thread_mode == GLOBAL && capture->mode == GLOBAL);
}

int refuse_unsafe_call(void) {
  int code = OK;
  for (Capture *capture = open_captures; capture; capture = capture->next_open)
    if (forbids_unsafe_calls(capture)) code = invalidate(capture, IN_CAPTURE);
  return code;
}

/* A wait for captured work could never end, so no mode allows these three. */

int refuse_wait_for_stream(Stream *stream) {
  if (drygpu_state.capturing) return fail(IN_CAPTURE);
  return stream->capture ? invalidate(stream->capture, IN_CAPTURE) : refuse_unsafe_call();
}

int refuse_wait_for_event(Event *event) {
  if (drygpu_state.capturing) return fail(IN_CAPTURE);
  return is_captured(event) ? invalidate(event->capture, CAPTURED_EVENT) : refuse_unsafe_call();
}

int refuse_wait_for_device(int device) {
  if (drygpu_state.capturing) return fail(IN_CAPTURE);
  int code = refuse_unsafe_call();
  for (Capture *capture = open_captures; capture; capture = capture->next_open)
    for (int branch = 0; branch < capture->branch_count; branch++)
      if (capture->branches[branch]->device == device) code = invalidate(capture, IN_CAPTURE);
  return code;
}

/* What it records */

static void add_branch(Capture *capture, Stream *stream) {
  stream->capture = capture;
  stream->branch = capture->branch_count++;
  stream->progress = (Progress){0};
  capture->branches[stream->branch] = stream;
}

int capture_node(Stream *stream, Node node) {
  Capture *capture = stream->capture;
  Node *added = malloc(sizeof node);
  *added = node;
  if (capture->first) capture->last->next = added;
  else capture->first = added;
  capture->last = added;
  stream->progress.nodes[stream->branch]++;
  return validity(capture);
}

int capture_event(Stream *stream, Event *event) {
  *event = (Event){.capture = stream->capture, .progress = stream->progress};
  return validity(stream->capture);
}

int capture_dependency(Stream *stream, Event *event) {
  if (!is_captured(event)) return event->stream ? invalidate(stream->capture, CAPTURE_ISOLATION) : OK;
  Capture *capture = event->capture;
  if (!stream->capture) {
    if (is_default(stream)) return invalidate(capture, CAPTURE_IMPLICIT);
    if (capture->branch_count == MOST_BRANCHES) return invalidate(capture, NO_MEMORY);
    add_branch(capture, stream);
  }
  if (stream->capture != capture) {
    invalidate(stream->capture, CAPTURE_MERGE);
    return invalidate(capture, CAPTURE_MERGE);
  }
  for (int branch = 0; branch < capture->branch_count; branch++)
    if (stream->progress.nodes[branch] < event->progress.nodes[branch])
      stream->progress.nodes[branch] = event->progress.nodes[branch];
  return validity(capture);
}

/* Beginning and ending */

int cudaStreamBeginCapture(void *handle, int mode) {
  static unsigned long long last_id;
  LOCKED;
  Stream *stream = stream_of(handle);
  if (is_lost(stream->device)) return fail(ASSERT);
  if (is_default(stream)) return fail(IN_CAPTURE);
  if (stream->capture) return fail(BAD_STATE);
  Capture *capture = malloc(sizeof *capture);
  *capture = (Capture){open_captures, ++last_id, ACTIVE, mode, pthread_self()};
  open_captures = capture;
  add_branch(capture, stream);
  return OK;
}

static int is_joined(const Capture *capture) {
  const Progress *origin = &capture->branches[0]->progress;
  for (int branch = 1; branch < capture->branch_count; branch++)
    if (origin->nodes[branch] < capture->branches[branch]->progress.nodes[branch]) return 0;
  return 1;
}

static void close_capture(Capture *capture) {
  Capture **link = &open_captures;
  while (*link != capture) link = &(*link)->next_open;
  *link = capture->next_open;
  capture->status = NOT_CAPTURING;
  for (int branch = 0; branch < capture->branch_count; branch++) capture->branches[branch]->capture = NULL;
}

int cudaStreamEndCapture(void *handle, Capture **graph) {
  LOCKED;
  Stream *stream = stream_of(handle);
  Capture *capture = stream->capture;
  *graph = NULL;
  if (!capture) return fail(BAD_STATE);
  if (stream != capture->branches[0]) return invalidate(capture, CAPTURE_UNMATCHED);
  if (capture->mode != RELAXED && !is_this_threads(capture)) return invalidate(capture, CAPTURE_WRONG_THREAD);
  int code = validity(capture) ?: is_joined(capture) ? OK : fail(CAPTURE_UNJOINED);
  close_capture(capture);
  if (code == OK) *graph = capture;
  return code;
}

void abandon_captures(void) {
  while (open_captures) close_capture(open_captures);
  drygpu_state.capturing = 0;
  thread_mode = GLOBAL;
}

/* Questions about it */

static int describe(void *handle, int *status, unsigned long long *id, Capture **graph, size_t *dependency_count) {
  LOCKED;
  Stream *stream = stream_of(handle);
  Capture *capture = stream->capture;
  *status = capture ? capture->status : drygpu_state.capturing ? ACTIVE : NOT_CAPTURING;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependency_count) *dependency_count = 0;
  return health(stream->device);
}
int cudaStreamIsCapturing(void *handle, int *status) { return describe(handle, status, NULL, NULL, NULL); }
int cudaStreamGetCaptureInfo_v2(void *handle, int *status, unsigned long long *id, Capture **graph,
                                void *dependencies, size_t *count) {
  return describe(handle, status, id, graph, count);
}
int cudaStreamGetCaptureInfo(void *handle, int *status, unsigned long long *id, Capture **graph,
                             void *dependencies, void *edges, size_t *count) {
  const int v13 = CUDA_MAJOR >= 13; /* before that, it takes only the first three */
  return describe(handle, status, id, v13 ? graph : NULL, v13 ? count : NULL);
}

/* Graphs */

/* A cuBLAS call adds no node here, so a true count could make torch warn of an empty graph. */
int cudaGraphGetNodes(Capture *graph, void *nodes, size_t *count) { *count = nodes ? 0 : 1; return OK; }
int cudaGraphInstantiate(Capture **executable, Capture *graph) { *executable = graph; return OK; }
int cudaGraphInstantiateWithFlags(Capture **executable, Capture *graph) { *executable = graph; return OK; }

/* Set by graphs.py. It returns whether the step ran. */
int (*drygpu_run_step)(int number, int device, void *stream);

void drygpu_capture_step(void *handle, int number) {
  LOCKED;
  Stream *stream = stream_of(handle);
  if (stream->capture && stream->capture->status == ACTIVE)
    capture_node(stream, (Node){.type = PYTHON_STEP, .detail = number});
}

static int replay_node(Stream *stream, Node node) {
  /* Without the lock, which a thread that holds the GIL may be waiting for. */
  if (node.type == PYTHON_STEP) return drygpu_run_step(node.detail, stream->device, stream) ? OK : fail(UNKNOWN);
  LOCKED;
  return submit(stream, node);
}

int cudaGraphLaunch(Capture *graph, void *handle) {
  Stream *stream = stream_of(handle);
  if (stream->capture) return invalidate(stream->capture, IN_CAPTURE);
  int code = health(stream->device);
  for (Node *node = graph->first; node && code == OK; node = node->next) code = replay_node(stream, *node);
  return code;
}
