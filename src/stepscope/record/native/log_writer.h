// One process's log: memory-mapped segments of records, and a file of JSON notes that names things.
// What is written is in the kernel's hands at once, so SIGKILL loses nothing.
#pragma once

#include <atomic>
#include <cstring>
#include <deque>
#include <string>
#include <string_view>

#include "clock.h"
#include "record.h"

namespace stepscope {

struct LogSettings {
  std::string parent_folder;
  std::string first_note;
  uint64_t segment_bytes;
  uint64_t max_bytes;
};

std::string quoted(std::string_view text);

// Not thread-safe. After a failure, which it reports on stderr, every call does nothing.
class LogWriter {
 public:
  explicit LogWriter(LogSettings settings) : settings_(std::move(settings)) {}

  void append(const Record& record) {
    if (cursor_ == window_end_ && !advance()) return;
    Record unfinished = record;
    unfinished.kind = 0;
    *cursor_ = unfinished;
    __atomic_store_n(&cursor_->kind, record.kind, __ATOMIC_RELEASE);
    __builtin_prefetch(++cursor_ + 2, 1);
    ++fresh_records_;
    ++appended_;
    ++in_window_;
  }

  // Most blocks and calls end at once. While their record is still mapped, their end is written into
  // it. `position` is what `last_position` said after appending it.
  uint64_t last_position() const { return appended_; }
  Record* amendable(uint64_t position) const {
    uint64_t back = appended_ - position + 1;
    return back <= in_window_ ? cursor_ - back : nullptr;
  }

  void note(std::string line);

  bool segment_is_full() const {
    return fresh_records_ * sizeof(Record) >= settings_.segment_bytes;
  }
  // `carry` appends the state that lets the new segment be read without the older ones.
  template <typename Carry>
  void rotate(Carry carry) {
    close_segment();
    carry();
    fresh_records_ = 0;
    drop_old_segments();
  }

  void close();
  void abandon();  // in a forked child: let go of the parent's files without touching them

  bool opened() const { return !folder_.empty(); }
  bool failed() const { return failed_; }
  const LogSettings& settings() const { return settings_; }

 private:
  bool open_folder();
  bool advance();
  void unmap();
  void close_segment();
  void drop_old_segments();
  bool fail(int error);
  std::string segment_path(uint64_t number) const;

  LogSettings settings_;
  std::string folder_;
  int notes_fd_ = -1;
  int segment_fd_ = -1;
  uint64_t segment_number_ = 0;
  uint64_t mapped_through_ = 0;  // file offset of the window's end
  uint64_t window_bytes_ = 0;    // only this much is mapped, so the job's memory stays flat
  uint64_t fresh_records_ = 0, appended_ = 0, in_window_ = 0;
  std::deque<uint64_t> closed_sizes_;  // of the segments kept, oldest first
  Record* cursor_ = nullptr;
  Record* window_end_ = nullptr;
  bool failed_ = false;
};

}  // namespace stepscope
