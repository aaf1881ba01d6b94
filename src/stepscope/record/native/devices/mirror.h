// What the log says that a caching allocator holds, for allocators that tell nothing themselves.
// Every change to it is reported to the core. It has no lock of its own.
#pragma once

#include <array>
#include <iterator>
#include <map>
#include <set>
#include <unordered_map>

#include "devices/adapter.h"

namespace stepscope::devices {

class Mirror {
 public:
  struct Totals {
    int64_t allocated = 0, reserved = 0;
  };

  const Totals& totals(int device) const { return totals_[device]; }

  // The device of an allocated block, or -1.
  int device_of(uint64_t address) const {
    const auto found = blocks_.find(address);
    return found == blocks_.end() ? -1 : found->second.block.place.index;
  }

  void allocate(const Block& block, bool older = false) {
    // Whatever lay there has gone, even if we did not see it go.
    for (auto it = first_ending_after(block.address);
         it != blocks_.end() && it->first < block.address + block.size;) {
      it = drop(it);
    }
    blocks_[block.address] = {block, false};
    totals_[block.place.index].allocated += block.size;
    (older ? on_older_block : on_alloc)(block.place, block.address, block.size, block.requested);
  }

  // Another stream uses the block, so the allocator will not reuse it right after its free.
  void share(uint64_t address) {
    const auto found = blocks_.find(address);
    if (found != blocks_.end()) found->second.shared = true;
  }

  void free(uint64_t address) {
    const auto found = blocks_.find(address);
    if (found == blocks_.end() || found->second.block.pending) return;
    if (found->second.shared) {
      make_pending(found->second.block);
    } else {
      drop(found);
    }
  }

  void release_pending(int device) {
    auto& pending = pending_[device];
    while (!pending.empty()) drop(blocks_.find(*pending.begin()));
  }

  void reserve(const Segment& segment) {
    const auto stale = segments_.find(segment.address);
    if (stale != segments_.end()) unreserve(stale);
    segments_[segment.address] = segment;
    totals_[segment.place.index].reserved += segment.size;
    on_reserve(segment.place, segment.address, segment.size);
  }

  // Reports every difference from the allocator's true contents on one device.
  void reconcile(int device, const Contents& truth, bool older) {
    const auto blocks = by_address(truth.blocks, device);
    const auto segments = by_address(truth.segments, device);
    for (auto it = blocks_.begin(); it != blocks_.end();) {
      Block& block = it->second.block;
      const Block* real = same_range(blocks, block);
      if (block.place.index == device && (!real || (block.pending && !real->pending))) {
        it = drop(it);
        continue;
      }
      if (real && real->pending && !block.pending) make_pending(block);
      ++it;
    }
    for (auto it = segments_.begin(); it != segments_.end();) {
      const bool gone = it->second.place.index == device && !same_range(segments, it->second);
      it = gone ? unreserve(it) : std::next(it);
    }
    for (const Segment& segment : truth.segments) {
      if (segment.place.index == device && !segments_.count(segment.address)) reserve(segment);
    }
    for (const Block& block : truth.blocks) {
      if (block.place.index == device && !block.pending && !blocks_.count(block.address)) {
        allocate(block, older);
      }
    }
  }

 private:
  struct Entry {
    Block block;
    bool shared;
  };
  using Blocks = std::map<uint64_t, Entry>;
  using Segments = std::map<uint64_t, Segment>;
  template <class Range>
  using Index = std::unordered_map<uint64_t, const Range*>;

  template <class Range>
  static Index<Range> by_address(const std::vector<Range>& ranges, int device) {
    Index<Range> index;
    for (const Range& range : ranges) {
      if (range.place.index == device) index[range.address] = &range;
    }
    return index;
  }

  template <class Range>
  static const Range* same_range(const Index<Range>& index, const Range& range) {
    const auto found = index.find(range.address);
    return found != index.end() && found->second->size == range.size ? found->second : nullptr;
  }

  Blocks::iterator first_ending_after(uint64_t address) {
    const auto next = blocks_.lower_bound(address);
    if (next == blocks_.begin()) return next;
    const auto previous = std::prev(next);
    return previous->first + previous->second.block.size > address ? previous : next;
  }

  void make_pending(Block& block) {
    block.pending = true;
    pending_[block.place.index].insert(block.address);
    totals_[block.place.index].allocated -= block.size;
    on_free(block.place, block.address, /*pending=*/true);
  }

  Blocks::iterator drop(Blocks::iterator it) {
    const Block& block = it->second.block;
    if (block.pending) {
      pending_[block.place.index].erase(block.address);
      on_release(block.place, block.address);
    } else {
      totals_[block.place.index].allocated -= block.size;
      on_free(block.place, block.address, /*pending=*/false);
    }
    return blocks_.erase(it);
  }

  Segments::iterator unreserve(Segments::iterator it) {
    const Segment& segment = it->second;
    totals_[segment.place.index].reserved -= segment.size;
    on_unreserve(segment.place, segment.address, segment.size);
    return segments_.erase(it);
  }

  // A process has one address space for all its devices.
  Blocks blocks_;
  Segments segments_;
  std::array<std::set<uint64_t>, kMaxDevices> pending_;
  std::array<Totals, kMaxDevices> totals_;
};

}  // namespace stepscope::devices
