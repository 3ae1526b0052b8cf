// A mock of CUDA's runtime and driver: two H100s whose kernels do nothing.
//
// Every call that is not defined here or in libraries.c succeeds and does nothing. Most calls are
// declared with only the leading arguments that the mock reads, which the C ABI allows.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "mock.h"

// What Python reads and sets. `Counts` in __init__.py describes the counters.
atomic_long launches, replays, waits, copies, uploads, downloads, pageable_copies;
atomic_long captured_uploads, reserved_bytes, devices_used;
atomic_int is_stuck;

long new_handle(void) {
  static atomic_long last = 16;
  return last += 16;
}

// Devices.

enum { DEVICES = 2, PROCESSORS = 132, SHARED_MEMORY = 232448 };
static const size_t MEMORY = 80UL << 30;
static __thread int current_device;

// A real device opens its context at the first call that needs one.
static void use_device(void) { devices_used |= 1L << current_device; }

GIVES(cudaGetDeviceCount, int, DEVICES)
GIVES(cuDeviceGetCount, int, DEVICES)
GIVES(cudaGetDevice, int, current_device)
GIVES(cuCtxGetDevice, int, current_device)
GIVES(cuCtxGetCurrent, long, 8)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cudaRuntimeGetVersion, int, 13000)

int cudaSetDevice(int device) {
  current_device = device;
  use_device();
  return 0;
}

int cuDeviceGet(int *device, int number) {
  *device = number;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = devices_used >> device & 1;
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = (struct cudaDeviceProp){
      .name = "NVIDIA H100 (mock)",
      .major = 9,
      .totalGlobalMem = MEMORY,
      .multiProcessorCount = PROCESSORS,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .l2CacheSize = 50 << 20,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = SHARED_MEMORY,
      .sharedMemPerMultiprocessor = SHARED_MEMORY + 1024,
      .memoryBusWidth = 5120,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
  };
  return 0;
}

static int device_attribute(enum cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return PROCESSORS;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    default: return SHARED_MEMORY;
  }
}

int cudaDeviceGetAttribute(int *value, int which) {
  *value = device_attribute(which);
  return 0;
}

int cuDeviceGetAttribute(int *value, int which) { return cudaDeviceGetAttribute(value, which); }

static int succeed(void) { return 0; }

int cudaGetDriverEntryPointByVersion(char *name, void **call, int version, long flags, int *status) {
  *call = dlsym(RTLD_DEFAULT, name) ?: succeed;
  if (status) *status = 0;
  return 0;
}

const char *cudaGetErrorName(void) { return "cudaErrorMock"; }

const char *cudaGetErrorString(int error) {
  return error == cudaErrorStreamCaptureUnsupported
             ? "operation not permitted when stream is capturing"
             : "an error of the mock";
}

// Streams and graphs. One capture runs at a time, and takes in the streams that wait for it.

static atomic_long capture;  // Its id, or 0.
static pthread_t capturing_thread;
static void *captured_streams[16];
static int captured_count;

static int is_captured(void *stream) {
  for (int i = 0; capture && i < captured_count; i++)
    if (captured_streams[i] == stream) return 1;
  return 0;
}

static int is_capturing(void) { return capture && pthread_equal(capturing_thread, pthread_self()); }

// A thread in the relaxed mode may wait while it captures.
static __thread int capture_mode;

int cudaThreadExchangeStreamCaptureMode(int *mode) {
  int before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return 0;
}

GIVES(cudaStreamCreateWithPriority, long, new_handle())
GIVES(cudaStreamCreateWithFlags, long, new_handle())
GIVES(cudaGraphInstantiateWithFlags, long, new_handle())

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

int cudaStreamBeginCapture(void *stream) {
  capturing_thread = pthread_self();
  captured_streams[0] = stream;
  captured_count = 1;
  capture = new_handle();
  return 0;
}

int cudaStreamEndCapture(void *stream, long *graph) {
  *graph = atomic_exchange(&capture, 0);
  return 0;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = is_captured(stream);
  return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, long *id, long *graph) {
  if (id) *id = is_captured(stream) ? capture : 0;
  if (graph) *graph = capture;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) {
  *count = 1;
  return 0;
}

int cudaGraphLaunch(void) {
  replays++;
  return 0;
}

// Events and waits. While `is_stuck`, no work on a device ends.

struct Event {
  long capture;
};

GIVES(cudaEventCreateWithFlags, struct Event *, calloc(1, sizeof(struct Event)))
GIVES(cudaEventElapsedTime, float, 1)

int cudaEventRecord(struct Event *event, void *stream) {
  event->capture = is_captured(stream) ? capture : 0;
  return 0;
}

int cudaEventRecordWithFlags(struct Event *event, void *stream) {
  return cudaEventRecord(event, stream);
}

int cudaStreamWaitEvent(void *stream, struct Event *event) {
  if (capture && event->capture == capture && !is_captured(stream))
    captured_streams[captured_count++] = stream;
  return 0;
}

int cudaEventQuery(void) { return is_stuck ? cudaErrorNotReady : 0; }

static int wait_for_device(void) {
  if (is_capturing() && capture_mode != cudaStreamCaptureModeRelaxed)
    return cudaErrorStreamCaptureUnsupported;
  waits++;
  while (is_stuck) usleep(1000);
  return 0;
}

int cudaStreamSynchronize(void) { return wait_for_device(); }
int cudaDeviceSynchronize(void) { return wait_for_device(); }
int cudaEventSynchronize(void) { return wait_for_device(); }

// Kernels.

int launch(void) {
  use_device();
  launches += !is_capturing();
  return 0;
}

LAUNCHES(cudaLaunchKernel)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
GIVES(cuModuleLoad, long, new_handle())
GIVES(cuModuleLoadData, long, new_handle())
GIVES(cuModuleGetFunction, long, new_handle())
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)

int cuFuncGetAttribute(int *value, int which) {
  enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
  *value = which == MAX_THREADS_PER_BLOCK ? 1024 : which == NUM_REGS ? 32 : 0;
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
  return 0;
}

// Memory. torch keeps tensors of up to 1 MiB in blocks of 2 MiB. Those are real, so that a small
// value survives a trip to the device and back. A larger block is only a range of addresses.

static const size_t SMALL_BLOCK = 2 << 20, ADDRESSES = 1UL << 42;
static char *large_blocks;

__attribute__((constructor)) static void reserve_addresses(void) {
  large_blocks = mmap(0, ADDRESSES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int is_large(const char *pointer) {
  return large_blocks <= pointer && pointer < large_blocks + ADDRESSES;
}

static void *zeroed_pages(size_t size) {
  return mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

int cudaMalloc(void **pointer, size_t size) {
  static atomic_size_t used;
  use_device();
  reserved_bytes += size;
  *pointer = size > SMALL_BLOCK ? large_blocks + atomic_fetch_add(&used, size) : zeroed_pages(size);
  return 0;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = MEMORY;
  return 0;
}

static struct {
  const char *start, *end;
} pinned[4096];
static atomic_int pinned_count;

static int is_pinned(const char *pointer) {
  for (int i = 0; i < pinned_count; i++)
    if (pinned[i].start <= pointer && pointer < pinned[i].end) return 1;
  return 0;
}

int cudaHostRegister(char *start, size_t size) {
  use_device();
  if (is_pinned(start)) return cudaErrorHostMemoryAlreadyRegistered;
  int i = pinned_count++;
  pinned[i].start = start;
  pinned[i].end = start + size;
  return 0;
}

int cudaHostUnregister(char *start) {
  for (int i = 0; i < pinned_count; i++)
    if (pinned[i].start == start) pinned[i].start = pinned[i].end = 0;
  return 0;
}

int cudaHostAlloc(void **pointer, size_t size) {
  return cudaHostRegister(*pointer = zeroed_pages(size), size);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *pointer) {
  *attributes = (struct cudaPointerAttributes){.type = is_pinned(pointer) ? cudaMemoryTypeHost : 0};
  return 0;
}

// Triton asks for the device's address of each of its arguments.
int cuPointerGetAttribute(void **address, int which, void *pointer) {
  *address = pointer;
  return 0;
}

int cudaMemcpyAsync(char *to, char *from, size_t size, enum cudaMemcpyKind kind) {
  if (is_capturing()) {
    captured_uploads += kind == cudaMemcpyHostToDevice;
    return 0;
  }
  if (kind == cudaMemcpyHostToDevice) {
    uploads++;
    pageable_copies += !is_pinned(from);
  } else if (kind == cudaMemcpyDeviceToHost) {
    downloads++;
    pageable_copies += !is_pinned(to);
  } else {
    copies++;
    launch();
  }
  if (!is_large(to)) is_large(from) ? memset(to, 0, size) : memmove(to, from, size);
  return 0;
}

int cudaMemsetAsync(char *to, int value, size_t size) {
  if (!is_capturing() && !is_large(to)) memset(to, value, size);
  return launch();
}
