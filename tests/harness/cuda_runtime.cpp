// Preloaded in front of libcudart: the calls that torch's caching allocator and copies make.
// Kernels do nothing, so tensors hold only what was copied into them.
#include <cuda_runtime_api.h>

#include <cstring>

#include "fake_device.h"

namespace {

thread_local int device = 0;

template <class Value, class Given>
cudaError_t answer(Value* out, Given value) {
  if (out) *out = value;
  return cudaSuccess;
}

}  // namespace

// The header has declared these with C linkage.
cudaError_t cudaGetDeviceCount(int* out) { return answer(out, fake::kDevices); }
cudaError_t cudaGetDevice(int* out) { return answer(out, device); }
cudaError_t cudaSetDevice(int index) { return answer(&device, index); }
cudaError_t cudaDriverGetVersion(int* out) { return answer(out, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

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

// The one function of the driver that torch calls. This library is also its libcuda.so.1.
extern "C" int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}
