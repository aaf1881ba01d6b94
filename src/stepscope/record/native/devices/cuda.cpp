// CUDA, through the caching allocator's trace tracker.
#include <c10/cuda/CUDACachingAllocator.h>

#include "devices/tracked_pool.h"

namespace caching = c10::cuda::CUDACachingAllocator;
using Pool = stepscope::devices::TrackedPool<caching::CUDAAllocator, stepscope::DeviceType::kCuda>;

const char* stepscope_attach() {
  auto* allocator = caching::get();
  return stepscope::devices::try_to_attach(allocator, [&] { Pool::get().attach(allocator); });
}

void stepscope_catch_up() { Pool::get().catch_up(); }
