#include "names.h"

namespace stepscope {
namespace {

using std::to_string;

uint64_t instruction_key(RawFrame raw) { return mix(mix(0, uintptr_t(raw.code)), raw.position); }

}  // namespace

Whence Names::whence(StackMemo& memo) {
  RawFrame frames[StackMemo::kDepth];
  void* object;
  int depth = read_frames(memo.thread(), frames, StackMemo::kDepth, module_call_code, &object);
  int known = memo.epoch == epoch_ ? memo.depth : 0;
  uint32_t current = 0;
  for (int at = 0; at < depth; ++at) {
    RawFrame raw = frames[depth - 1 - at];
    if (at >= known || memo.frames[at].code != raw.code || memo.frames[at].position != raw.position) {
      known = 0;
      memo.frames[at] = raw;
      Shortcut& shortcut = shortcuts_[mix(current, raw.position << 16) >> 1 & (kShortcuts - 1)];
      if (shortcut.raw.position != raw.position || shortcut.raw.code != raw.code || shortcut.caller != current) {
        shortcut = {raw, current, stack(current, frame(raw))};
      }
      memo.stacks[at] = shortcut.stack;
    }
    current = memo.stacks[at];
  }
  memo.epoch = epoch_;
  memo.depth = depth;
  return {current, object ? module(object) : 0};
}

bool Names::still_at(const StackMemo& memo, uint32_t stack) const {
  if (memo.epoch != epoch_ || !memo.depth || memo.stacks[memo.depth - 1] != stack) return false;
  RawFrame top = read_top_frame(memo.thread()), last = memo.frames[memo.depth - 1];
  return top.code == last.code && top.position == last.position;
}

// The offset is part of a frame, so that two calls on one line stay apart.
[[gnu::noinline]] uint32_t Names::frame(RawFrame raw) {
  uint32_t& id = frame_by_instruction_[instruction_key(raw)];
  if (id) return id;
  positions_by_code_[raw.code].push_back(raw.position);
  char file[1024], function[256];
  read_file_name(raw.code, file, sizeof file);
  read_function_name(raw.code, function, sizeof function);
  std::string content = "\"file\":" + quoted(file) + ",\"line\":" + to_string(read_line(raw)) +
                        ",\"function\":" + quoted(function) + ",\"offset\":" + to_string(read_offset(raw));
  auto [entry, fresh] = frame_by_content_.try_emplace(content, frame_by_content_.size() + 1);
  id = entry->second;
  if (fresh) log_.note("{\"note\":\"frame\",\"id\":" + to_string(id) + "," + content + "}");
  return id;
}

[[gnu::noinline]] uint32_t Names::stack(uint32_t caller, uint32_t frame) {
  uint32_t& id = stacks_[uint64_t(caller) << 32 | frame];
  if (!id) {
    id = stacks_.size();
    log_.note("{\"note\":\"stack\",\"id\":" + to_string(id) + ",\"caller\":" + to_string(caller) +
              ",\"frame\":" + to_string(frame) + "}");
  }
  return id;
}

uint32_t Names::module(void* object) {
  Module& known = modules_[uintptr_t(object)];
  const char* type_name = read_type_name(object);
  if (known.type_name != type_name) {
    known = {++last_module_, type_name};
    log_.note("{\"note\":\"module\",\"id\":" + to_string(known.id) + ",\"address\":" +
              to_string(uintptr_t(object)) + ",\"type\":" + quoted(type_name) + "}");
  }
  return known.id;
}

uint32_t Names::text(const std::string& text) {
  auto [entry, fresh] = texts_.try_emplace(text, texts_.size() + 1);
  if (fresh) {
    log_.note("{\"note\":\"text\",\"id\":" + to_string(entry->second) + ",\"text\":" + quoted(text) + "}");
  }
  return entry->second;
}

// The address may soon belong to other code.
void Names::forget_code(void* code) {
  auto entry = positions_by_code_.find(code);
  if (entry == positions_by_code_.end()) return;
  for (size_t position : entry->second) frame_by_instruction_.erase(instruction_key({code, position}));
  positions_by_code_.erase(entry);
  shortcuts_.assign(kShortcuts, {});
  ++epoch_;
}

}  // namespace stepscope
