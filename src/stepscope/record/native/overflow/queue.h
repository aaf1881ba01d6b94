// Checks on an accelerator without waiting for it. Each result's extremes go into a sheet on the
// device, and the sheets are read when the host waits anyway, or after many calls.
#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <unordered_set>

#include "calls.h"

namespace stepscope::overflow {

class Queue {
 public:
  bool empty() const { return !length_.load(std::memory_order_relaxed); }

  // Small tensors are kept until their call is judged, so that an origin can show its inputs.
  void hold_if_small(Operand& operand, const at::Tensor& tensor) {
    constexpr size_t kLargest = 4 << 20, kMostBytes = 32 << 20;
    if (operand.is_parameter) return;  // it will stay anyway
    size_t bytes = storage_of(tensor)->nbytes();
    if (bytes > kLargest || held_bytes_ + bytes > kMostBytes) return;
    held_bytes_ += bytes;
    operand.held = tensor.tensor_data();
  }

  static void measure(Operand& operand, const at::Tensor& tensor) {
    constexpr int64_t kRows = 1024;
    struct Sheet {
      at::Tensor values;
      int64_t used = 0;
    };
    // Never destroyed: a thread may end after the device's runtime has.
    static thread_local auto& sheets = *new std::map<std::pair<int, c10::ScalarType>, Sheet>;
    if (!exponents_of(operand.type) || tensor.is_complex() || !span_of(tensor)) return;
    OwnWork own;
    Sheet& sheet = sheets[{tensor.device().index(), operand.type}];
    if (!sheet.values.defined() || sheet.used == kRows) sheet = {at::empty({2 * kRows}, tensor.options())};
    at::Tensor low = sheet.values.select(0, 2 * sheet.used), high = sheet.values.select(0, 2 * sheet.used + 1);
    at::aminmax_out(low, high, tensor);
    operand.sheet = sheet.values;
    operand.row = sheet.used++;
  }

  void push(Call call, bool then_flush) {
    constexpr size_t kLongest = 512;
    for (const Operand& operand : call.operands) {
      if (!operand.sheet.defined()) continue;
      call.stream = c10::impl::VirtualGuardImpl(operand.device.type()).getStream(operand.device);
      break;
    }
    {
      std::lock_guard lock(shared_lock());
      calls_.push_back(std::move(call));
      length_ = calls_.size();
    }
    if (then_flush || length_ >= kLongest) flush();
  }

  void flush() {
    if (empty()) return;
    std::vector<Call> calls = take();
    read_sheets(calls);
    std::unordered_set<uintptr_t> written_later;
    for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
      for (Operand& operand : call->operands) operand.overwritten |= written_later.count(operand.id());
      for (Operand& operand : call->operands) {
        if (operand.is_output) written_later.insert(operand.id());
      }
    }
    for (Call& call : calls) consider(call);
  }

  std::vector<Call> take() {
    std::lock_guard lock(shared_lock());
    length_ = held_bytes_ = 0;
    return std::exchange(calls_, {});
  }

 private:
  static void read_sheets(std::vector<Call>& calls) {
    OwnWork own;
    std::unordered_set<c10::Stream> waited;
    for (const Call& call : calls) {
      if (!call.stream || !waited.insert(*call.stream).second) continue;
      c10::impl::VirtualGuardImpl device(call.stream->device_type());
      // The copy below waits for the current stream.
      if (*call.stream != device.getStream(call.stream->device())) device.synchronizeStream(*call.stream);
    }
    std::unordered_map<void*, at::Tensor> on_host;
    std::unordered_map<uintptr_t, const Operand*> last_write;
    for (Call& call : calls) {
      for (Operand& operand : call.operands) {  // inputs come first
        if (operand.sheet.defined()) {
          at::Tensor& values = on_host[operand.sheet.unsafeGetTensorImpl()];
          if (!values.defined()) values = operand.sheet.cpu().to(at::kDouble);
          operand.low = values.const_data_ptr<double>()[2 * operand.row];
          operand.high = values.const_data_ptr<double>()[2 * operand.row + 1];
          operand.kinds = kinds_between(operand.low, operand.high);
          last_write[operand.id()] = &operand;
        } else if (const Operand* made = last_write[operand.id()]; made && made->is_whole && operand.is_whole) {
          operand.low = made->low;
          operand.high = made->high;
        }
      }
    }
  }

  std::vector<Call> calls_;
  std::atomic<size_t> length_{0}, held_bytes_{0};
};

inline Queue& queue = *new Queue;

}  // namespace stepscope::overflow
