// The part of Huawei's ACL runtime that must do something for torch_npu to manage memory.
// npu.py adds the other functions, which only report success.
#include <algorithm>
#include <cstring>

#include "fake_device.h"

namespace {

constexpr int kSuccess = 0, kNoContext = 107002, kNoMemory = 207001;

// A context is a device's number plus one, so that null means that there is none.
thread_local intptr_t context = 0;

int device() { return std::max<int>(context - 1, 0); }

template <class Value, class Given>
int answer(Value* out, Given value) {
  *out = value;
  return kSuccess;
}

int take(void** out, size_t bytes) {
  *out = fake::memory().take(device(), bytes);
  return *out ? kSuccess : kNoMemory;
}

int give_back(void* pages) {
  fake::memory().give_back(pages);
  return kSuccess;
}

int copy(void* target, const void* source, size_t bytes) {
  std::memmove(target, source, bytes);
  return kSuccess;
}

}  // namespace

extern "C" {

const char* aclrtGetSocName() { return "Ascend910B1"; }
const char* aclGetRecentErrMsg() { return ""; }

int aclrtGetDeviceCount(uint32_t* out) { return answer(out, fake::kDevices); }
int aclrtGetDevice(int32_t* out) { return context ? answer(out, device()) : kNoContext; }
int aclrtSetDevice(int32_t index) { return answer(&context, index + 1); }
int aclrtGetCurrentContext(intptr_t* out) { return answer(out, context); }
int aclrtSetCurrentContext(intptr_t chosen) { return answer(&context, chosen); }

int aclrtCreateStream(void** out) { return fake::make_handle(out); }
int aclrtCreateStreamWithConfig(void** out) { return fake::make_handle(out); }
int aclrtCreateEventWithFlag(void** out) { return fake::make_handle(out); }
int aclrtCreateEventExWithFlag(void** out) { return fake::make_handle(out); }
int aclrtQueryEventStatus(void*, int* complete) { return answer(complete, !fake::busy); }

int aclrtMalloc(void** out, size_t bytes) { return take(out, bytes); }
int aclrtMallocAlign32(void** out, size_t bytes) { return take(out, bytes); }
int aclrtFree(void* pages) { return give_back(pages); }
int aclrtGetMemInfo(int, size_t* available, size_t* total) {
  *available = fake::memory().available(device());
  return answer(total, fake::memory().capacity);
}

// Expandable segments. The reserved range is usable at once; physical memory is only counted.
int aclrtReserveMemAddress(void** out, size_t bytes) { return answer(out, fake::map_pages(bytes)); }
int aclrtMallocPhysical(void** out, size_t bytes) { return take(out, bytes); }
int aclrtFreePhysical(void* handle) { return give_back(handle); }

int aclrtMallocHost(void** out, size_t bytes) { return answer(out, std::malloc(bytes)); }
int aclrtFreeHost(void* data) {
  std::free(data);
  return kSuccess;
}

int aclrtMemcpy(void* target, size_t, const void* source, size_t bytes) {
  return copy(target, source, bytes);
}
int aclrtMemcpyAsync(void* target, size_t, const void* source, size_t bytes) {
  return copy(target, source, bytes);
}
}
