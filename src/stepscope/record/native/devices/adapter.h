// What all adapters share. The CUDA and NPU caching allocators have one ancestor, so their
// snapshots, statistics and entry points have the same names, though not the same types.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/Exception.h>
#include <pthread.h>

#include <cstdint>
#include <string>
#include <vector>

#include "recorder.h"

namespace stepscope::devices {

constexpr int kMaxDevices = 128;  // c10::DeviceIndex is a signed byte
constexpr size_t kAllPools = 0;   // StatType::AGGREGATE

struct Segment {
  Place place;
  uint64_t address, size;
};

struct Block {
  Place place;
  uint64_t address, size, requested;
  bool pending;  // given up by the program, but another stream may still use it
};

struct Contents {
  std::vector<Segment> segments;
  std::vector<Block> blocks;
};

template <class Pointer>
uint64_t as_number(Pointer value) {
  return (uint64_t)value;  // a pointer in some releases and an integer in others
}

// Costs time in proportion to the number of blocks.
template <class Allocator>
Contents contents_of(Allocator* allocator, DeviceType type) {
  Contents contents;
  const auto snapshot = allocator->snapshot();
  for (const auto& segment : snapshot.segments) {
    const Place place{type, static_cast<int>(segment.device), as_number(segment.stream)};
    uint64_t address = segment.address;
    contents.segments.push_back({place, address, as_number(segment.total_size)});
    for (const auto& block : segment.blocks) {
      if (block.allocated || block.active) {
        contents.blocks.push_back({place, address, as_number(block.size),
                                   as_number(block.requested_size), !block.allocated});
      }
      address += block.size;
    }
  }
  return contents;
}

inline uint64_t address_of(const c10::DataPtr& data) { return as_number(data.get()); }
inline uint64_t address_of(void* data) { return as_number(data); }

// Older torch_npu releases have no exception type for it.
inline bool is_out_of_memory(const c10::Error& error) {
  return error.msg().find("out of memory") != std::string::npos;
}

// A forked child cannot use the device, and may have inherited our locks in a locked state.
inline bool in_forked_child = false;
inline bool active() { return !in_forked_child && recording(); }

// Runs `attach` for Python. Gives null, or the reason for which it failed.
template <class Allocator, class Attach>
const char* try_to_attach(Allocator* allocator, Attach attach) {
  static std::string reason;
  [[maybe_unused]] static const int once =
      pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });
  try {
    if (in_forked_child) return nullptr;
    if (allocator->name() != "native") {
      reason = "the job uses the " + allocator->name() + " allocator, and only the native " +
               "caching allocator can be observed. Run it once with the native one";
    } else if (!allocator->initialized()) {
      reason = "its allocator was not ready when the device was initialised";
    } else {
      attach();
      return nullptr;
    }
  } catch (const c10::Error& error) {
    reason = error.msg();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  return reason.c_str();
}

}  // namespace stepscope::devices

// Python calls these two through ctypes, without the GIL.
extern "C" {
// Installs the hooks on the first call, and reports what the pools already hold on every call.
STEPSCOPE_API const char* stepscope_attach();
// Reports what has happened, but could not be seen as it happened.
STEPSCOPE_API void stepscope_catch_up();
}
