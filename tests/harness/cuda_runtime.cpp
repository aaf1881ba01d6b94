// Preloaded in front of libcudart: the calls that torch's caching allocator and copies make.
// Kernels do nothing, so tensors hold only what was copied into them.
#include <cuda_runtime_api.h>

#include <cstring>
#include <string_view>

#include "fake_device.h"

namespace {

thread_local int device = 0;

template <class Value, class Given>
cudaError_t answer(Value* out, Given value) {
  if (out) *out = value;
  return cudaSuccess;
}

// The driver's calls behind expandable segments. The reserved range is usable at once, and
// physical memory is only counted.
int reserve_addresses(void** out, size_t bytes) { return answer(out, fake::map_pages(bytes)); }
int create_physical(void** out, size_t bytes) { return cudaMalloc(out, bytes); }
int no_such_feature(int* out) { return answer(out, 0); }
int succeed() { return 0; }

void* driver_function(std::string_view name) {
  if (name == "cuMemAddressReserve") return reinterpret_cast<void*>(reserve_addresses);
  if (name == "cuMemCreate") return reinterpret_cast<void*>(create_physical);
  if (name == "cuMemRelease") return reinterpret_cast<void*>(cudaFree);
  if (name == "cuDeviceGetAttribute") return reinterpret_cast<void*>(no_such_feature);
  return reinterpret_cast<void*>(succeed);
}

}  // namespace

// The header has declared these with C linkage.
cudaError_t cudaGetDeviceCount(int* out) { return answer(out, fake::kDevices); }
cudaError_t cudaGetDevice(int* out) { return answer(out, device); }
cudaError_t cudaSetDevice(int index) { return answer(&device, index); }
cudaError_t cudaDriverGetVersion(int* out) { return answer(out, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *out = driver_function(name);
  return answer(result, cudaDriverEntryPointSuccess);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int) {
  *out = {};
  std::strcpy(out->name, "Host memory");
  out->totalGlobalMem = fake::memory().capacity;
  out->major = 9;
  out->warpSize = 32;
  out->multiProcessorCount = 1;
  out->maxThreadsPerBlock = out->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** out, size_t bytes) {
  *out = fake::memory().take(device, bytes);
  return *out ? cudaSuccess : cudaErrorMemoryAllocation;
}
cudaError_t cudaFree(void* pages) {
  fake::memory().give_back(pages);
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = fake::memory().available(device);
  return answer(total, fake::memory().capacity);
}
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  std::memmove(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -1);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  return cudaError_t(fake::make_handle(out));
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* out) {
  return answer(out, cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* out,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return answer(out, cudaStreamCaptureStatusNone);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) {
  return cudaError_t(fake::make_handle(out));
}
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return fake::busy ? cudaErrorNotReady : cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

// The one function that torch takes from the driver directly. This library is its libcuda.so.1.
extern "C" int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}
