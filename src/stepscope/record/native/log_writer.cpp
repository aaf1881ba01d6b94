#include "log_writer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <numeric>

namespace stepscope {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

}  // namespace

std::string quoted(std::string_view text) {
  std::string out = "\"";
  for (unsigned char c : text) {
    if (c < 0x20 || c == '"' || c == '\\') {
      char escape[8];
      snprintf(escape, sizeof escape, "\\u%04x", c);
      out += escape;
    } else {
      out += static_cast<char>(c);
    }
  }
  return out + '"';
}

bool LogWriter::open_folder() {
  if (failed_) return false;
  if (opened()) return true;
  char host[256] = {};
  gethostname(host, sizeof host - 1);
  // The time tells apart two lives of one pid, before and after an exec.
  std::string folder = settings_.parent_folder + "/" + host + "-" + std::to_string(getpid()) + "-" +
                       std::to_string(now());
  if (mkdir(folder.c_str(), 0777)) return fail(errno);
  folder_ = folder;
  notes_fd_ = open((folder + "/notes.jsonl").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (notes_fd_ < 0) return fail(errno);
  note("{\"note\":\"identity\",\"host\":" + quoted(host) + ",\"pid\":" + std::to_string(getpid()) +
       ",\"parent_pid\":" + std::to_string(getppid()) + ",\"time_ns\":" + std::to_string(now()) + "}");
  note(settings_.first_note);
  return !failed_;
}

void LogWriter::note(std::string line) {
  if (!open_folder()) return;
  line += '\n';
  for (size_t done = 0; done < line.size();) {
    ssize_t count = write(notes_fd_, line.data() + done, line.size() - done);
    if (count < 0 && errno != EINTR) return void(fail(errno));
    if (count > 0) done += count;
  }
}

std::string LogWriter::segment_path(uint64_t number) const {
  char name[32];
  snprintf(name, sizeof name, "/%08llu.log", static_cast<unsigned long long>(number));
  return folder_ + name;
}

bool LogWriter::advance() {
  if (!open_folder()) return false;
  unmap();
  // Each unmapping flushes the job's TLB, so windows widen once the log is under way.
  window_bytes_ = std::min<uint64_t>(1 << 20, settings_.segment_bytes / 4) & ~0xffffULL;
  window_bytes_ = std::clamp<uint64_t>(mapped_through_, 1 << 16, std::max<uint64_t>(window_bytes_, 1 << 16));
  if (segment_fd_ < 0) {
    segment_fd_ = open(segment_path(++segment_number_).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (segment_fd_ < 0) return fail(errno);
    mapped_through_ = 0;
  }
  // Writing to a page that the disk cannot back raises SIGBUS, so claim the space first.
  int error;
  while ((error = posix_fallocate(segment_fd_, mapped_through_, window_bytes_)) == EINTR) continue;
  if (error) return fail(error);
  void* window =
      mmap(nullptr, window_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, segment_fd_, mapped_through_);
  if (window == MAP_FAILED) return fail(errno);
  madvise(window, window_bytes_, kPopulateWrite);  // one call instead of a fault per page
  cursor_ = static_cast<Record*>(window);
  window_end_ = cursor_ + window_bytes_ / sizeof(Record);
  if (mapped_through_ == 0) {
    Record header{};
    header.kind = kHeader;
    header.stack = kLogVersion;
    header.time = now();
    header.id = segment_number_;
    header.address = kLogMagic;
    *cursor_++ = header;
  }
  mapped_through_ += window_bytes_;
  return true;
}

void LogWriter::unmap() {
  if (window_end_) munmap(reinterpret_cast<char*>(window_end_) - window_bytes_, window_bytes_);
  cursor_ = window_end_ = nullptr;
  in_window_ = 0;
}

void LogWriter::close_segment() {
  if (segment_fd_ < 0) return;
  unmap();
  ::close(segment_fd_);
  segment_fd_ = -1;
  closed_sizes_.push_back(mapped_through_);
}

void LogWriter::drop_old_segments() {
  uint64_t total = std::accumulate(closed_sizes_.begin(), closed_sizes_.end(),
                                   mapped_through_ + settings_.segment_bytes + window_bytes_);
  for (; !failed_ && total > settings_.max_bytes && !closed_sizes_.empty(); closed_sizes_.pop_front()) {
    unlink(segment_path(segment_number_ - closed_sizes_.size()).c_str());
    total -= closed_sizes_.front();
  }
}

bool LogWriter::fail(int error) {
  failed_ = true;
  dprintf(STDERR_FILENO, "stepscope: recording ends here, and the job goes on: cannot write to %s: %s\n",
          settings_.parent_folder.c_str(), strerror(error));
  // The newest header is already on disk, so it can take the cause even when nothing else fits.
  uint64_t number = segment_number_ - (mapped_through_ == 0);
  int fd = open(segment_path(number).c_str(), O_WRONLY | O_CLOEXEC);
  if (fd >= 0) {
    uint32_t code = error;
    [[maybe_unused]] ssize_t ignored = pwrite(fd, &code, sizeof code, offsetof(Record, detail));
    ::close(fd);
  }
  abandon();
  return false;
}

void LogWriter::close() {
  if (opened()) note("{\"note\":\"end\",\"time_ns\":" + std::to_string(now()) + "}");
  abandon();
}

void LogWriter::abandon() {
  close_segment();
  if (notes_fd_ >= 0) ::close(notes_fd_);
  notes_fd_ = -1;
  failed_ = true;
}

}  // namespace stepscope
