/* Streams, events and waits.
 *
 * Device memory changes at once, in the order of the host's calls. What the host can observe lags: a copy to pinned
 * memory, an event or a failed assert stays in its stream's queue until something waits for it or for later work.
 */
#include "drygpu.h"

enum { POLLS_PER_WAIT = 100 }; /* a loop that polls has to end, but one lucky query must not stand in for a wait */
enum { EXTERNAL = 1 };         /* the flag that keeps an event out of a capture */

struct Work {
  Work *next;
  int64_t ticket;
  enum { DOWNLOAD, DEPENDENCY, ASSERTION } type;
  Stream *awaited;
  int64_t awaited_ticket;
  void *to, *bytes;
  size_t size;
};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
pthread_mutex_t *take_lock(void) { pthread_mutex_lock(&lock); return &lock; }
void release_lock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }

/* Streams. The first few are the devices' default streams. All are non-blocking, as torch's are. */

static Stream streams[MOST_STREAMS];
static int stream_count = MOST_DEVICES;
static int64_t last_ticket;

__attribute__((constructor)) static void number_default_streams(void) {
  for (int device = 0; device < MOST_DEVICES; device++) streams[device].device = device;
}
static Stream *stream_on(int device, void *handle) {
  int is_ours = (uintptr_t)handle - (uintptr_t)streams < sizeof streams;
  return is_ours ? handle : &streams[device];
}
Stream *stream_of(void *handle) { return stream_on(current_device, handle); }
int is_default(const Stream *stream) { return stream < streams + MOST_DEVICES; }

int cudaStreamCreate(Stream **stream) {
  LOCKED;
  if (stream_count == MOST_STREAMS) return fail(NO_MEMORY);
  *stream = &streams[stream_count++];
  (*stream)->device = current_device;
  return OK;
}
int cudaStreamCreateWithFlags(Stream **stream, unsigned flags) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) { return cudaStreamCreate(stream); }

/* Issuing work */

static int64_t take_ticket(Stream *stream) { return stream->issued = ++last_ticket; }

static void enqueue(Stream *stream, Work work) {
  Work *queued = malloc(sizeof work);
  *queued = work;
  queued->ticket = take_ticket(stream);
  if (stream->first) stream->last->next = queued;
  else stream->first = queued;
  stream->last = queued;
}

void queue_download(Stream *stream, void *to, const void *from, size_t size) {
  void *bytes = memcpy(malloc(size), from, size);
  enqueue(stream, (Work){.type = DOWNLOAD, .to = to, .bytes = bytes, .size = size});
}

int submit(Stream *stream, Node node) {
  if (is_lost(stream->device)) return fail(ASSERT);
  if (stream->capture) return capture_node(stream, node);
  take_ticket(stream);
  if (node.type == COPY) run_copy(stream, &node);
  if (node.type == FILL) run_fill(&node);
  if (node.type == FAILED_ASSERT) enqueue(stream, (Work){.type = ASSERTION});
  int status = health(stream->device); /* even a quick device reports an assert only to a later call */
  if (drygpu_state.keeps_up) finish_device(stream->device);
  return status;
}

/* Finishing work */

static void finish_up_to(Stream *stream, int64_t ticket) {
  while (stream->first && stream->first->ticket <= ticket) {
    Work *work = stream->first;
    stream->first = work->next;
    if (!is_lost(stream->device)) {
      if (work->type == DOWNLOAD) memcpy(work->to, work->bytes, work->size);
      if (work->type == DEPENDENCY) finish_up_to(work->awaited, work->awaited_ticket);
      if (work->type == ASSERTION) drygpu_state.poisoned |= 1 << stream->device;
    }
    free(work->bytes);
    free(work);
  }
  if (ticket > stream->finished) {
    stream->finished = ticket;
    stream->polls = 0;
  }
}
void finish_stream(Stream *stream) { finish_up_to(stream, stream->issued); }

static Stream *with_oldest_work(int device) {
  Stream *oldest = NULL;
  for (Stream *stream = streams; stream < streams + stream_count; stream++) {
    if (stream->device != device || !stream->first) continue;
    if (!oldest || stream->first->ticket < oldest->first->ticket) oldest = stream;
  }
  return oldest;
}

/* In the order of issue, so that what an assert cuts off does not depend on the streams' numbers. */
void finish_device(int device) {
  for (Stream *stream; (stream = with_oldest_work(device));) finish_up_to(stream, stream->first->ticket);
  for (Stream *stream = streams; stream < streams + stream_count; stream++)
    if (stream->device == device) finish_stream(stream);
}

static int poll_for(Stream *stream, int64_t ticket) {
  if (ticket > stream->finished && !is_lost(stream->device)) {
    if (++stream->polls < POLLS_PER_WAIT) return NOT_READY;
    finish_up_to(stream, ticket);
  }
  return health(stream->device);
}

int cudaDeviceSynchronize(void) {
  LOCKED;
  COUNT(stream_waits, 1);
  int refusal = refuse_wait_for_device(current_device);
  if (refusal) return refusal;
  finish_device(current_device);
  return health(current_device);
}

int cudaStreamSynchronize(void *handle) {
  LOCKED;
  COUNT(stream_waits, 1);
  Stream *stream = stream_of(handle);
  int refusal = refuse_wait_for_stream(stream);
  if (refusal) return refusal;
  finish_stream(stream);
  return health(stream->device);
}

int cudaStreamQuery(void *handle) {
  LOCKED;
  Stream *stream = stream_of(handle);
  return refuse_wait_for_stream(stream) ?: poll_for(stream, stream->issued);
}

/* Events */

int cudaEventCreate(Event **event) { *event = calloc(1, sizeof **event); return OK; }
int cudaEventCreateWithFlags(Event **event, unsigned flags) { return cudaEventCreate(event); }
int cudaEventDestroy(Event *event) { free(event); return OK; }

int cudaEventRecordWithFlags(Event *event, void *handle, unsigned flags) {
  LOCKED;
  Stream *stream = stream_of(handle);
  if (stream->capture) return flags & EXTERNAL ? OK : capture_event(stream, event);
  *event = (Event){.stream = stream, .ticket = take_ticket(stream)};
  return health(stream->device);
}
int cudaEventRecord(Event *event, void *handle) { return cudaEventRecordWithFlags(event, handle, 0); }

int cudaStreamWaitEvent(void *handle, Event *event, unsigned flags) {
  LOCKED;
  Stream *stream = stream_of(handle);
  if (stream->capture || is_captured(event)) return flags & EXTERNAL ? OK : capture_dependency(stream, event);
  if (event->stream)
    enqueue(stream, (Work){.type = DEPENDENCY, .awaited = event->stream, .awaited_ticket = event->ticket});
  return health(stream->device);
}

int cudaEventSynchronize(Event *event) {
  LOCKED;
  COUNT(event_waits, 1);
  int refusal = refuse_wait_for_event(event);
  if (refusal || !event->stream) return refusal;
  finish_up_to(event->stream, event->ticket);
  return health(event->stream->device);
}

int cudaEventQuery(Event *event) {
  LOCKED;
  int refusal = refuse_wait_for_event(event);
  return refusal || !event->stream ? refusal : poll_for(event->stream, event->ticket);
}

/* For controls.py */

void drygpu_catch_up(void) {
  LOCKED;
  for (int device = 0; device < MOST_DEVICES; device++) finish_device(device);
}

void drygpu_fail_assert(int device, void *handle) {
  LOCKED;
  if (!is_lost(device)) submit(stream_on(device, handle), (Node){.type = FAILED_ASSERT});
}

void drygpu_heal(void) {
  LOCKED;
  abandon_captures();
  drygpu_catch_up();
  drygpu_state.poisoned = 0;
  cudaGetLastError();
}
