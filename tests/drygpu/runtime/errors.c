/* The last error of each thread, and the lost context of each device. */
#include "drygpu.h"

State drygpu_state;
static __thread int last_error;

int fail(int code) { return last_error = code; }
int is_lost(int device) { return drygpu_state.poisoned >> device & 1; }
int health(int device) { return is_lost(device) ? fail(ASSERT) : OK; }

int cudaPeekAtLastError(void) { return is_lost(current_device) ? ASSERT : last_error; }
int cudaGetLastError(void) {
  int code = cudaPeekAtLastError();
  last_error = OK;
  return code;
}

/* The texts are those of libcudart. */
const char *cudaGetErrorString(int code) {
  switch (code) {
    case OK: return "no error";
    case BAD_VALUE: return "invalid argument";
    case NO_MEMORY: return "out of memory";
    case BAD_CONFIG: return "invalid configuration argument";
    case BAD_DEVICE: return "invalid device ordinal";
    case BAD_STATE: return "the operation cannot be performed in the present state";
    case NOT_READY: return "device not ready";
    case ASSERT: return "device-side assert triggered";
    case IN_CAPTURE: return "operation not permitted when stream is capturing";
    case CAPTURE_INVALIDATED: return "operation failed due to a previous error during capture";
    case CAPTURE_MERGE: return "operation would result in a merge of separate capture sequences";
    case CAPTURE_UNMATCHED: return "capture was not ended in the same stream as it began";
    case CAPTURE_UNJOINED: return "capturing stream has unjoined work";
    case CAPTURE_ISOLATION: return "dependency created on uncaptured work in another stream";
    case CAPTURE_IMPLICIT: return "operation would make the legacy stream depend on a capturing blocking stream";
    case CAPTURED_EVENT: return "operation not permitted on an event last recorded in a capturing stream";
    case CAPTURE_WRONG_THREAD: return "attempt to terminate a thread-local capture sequence from another thread";
    default: return "unknown error";
  }
}
const char *cudaGetErrorName(int code) { return cudaGetErrorString(code); }
