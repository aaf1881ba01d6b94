// A call as Python gets to see it, and the storages that Python wants to hear about.
#pragma once

#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "scan.h"

namespace stepscope::overflow {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Guards the marks and the queue. Nothing that holds it runs an operator, or waits for the GIL.
inline std::mutex& shared_lock() {
  static std::mutex mutex;
  [[maybe_unused]] static int fork_safe =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

struct Operand {
  Operand(const at::Tensor& tensor, int argument, int item, bool is_output)
      : argument(argument),
        item(item),
        is_output(is_output),
        is_parameter(tensor.requires_grad() && !tensor.is_view() && tensor.is_leaf()),
        is_whole(tensor.nbytes() >= storage_of(tensor)->nbytes()),
        type(tensor.scalar_type()),
        device(tensor.device()),
        shape(tensor.sizes()),
        storage(tensor.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl()),
        seen(tensor.getIntrusivePtr()) {}

  uintptr_t id() const { return uintptr_t(storage._unsafe_get_target()); }

  // The tensor with the values that the call saw; undefined if they are gone.
  at::Tensor intact() const {
    if (copy.defined() || overwritten) return copy;
    if (held.defined()) return held;
    auto alive = seen.lock();
    at::Tensor tensor = alive ? at::Tensor(std::move(alive)) : at::Tensor();
    return tensor.defined() && uintptr_t(storage_of(tensor)) == id() ? tensor.tensor_data() : at::Tensor();
  }

  int argument;  // for an output: the argument that was changed, or -1 less the result's index
  int item;      // its place in a list, or -1
  bool is_output, is_parameter, is_whole, overwritten = false;
  int kinds = 0;  // of an output
  double low = NAN, high = NAN;  // on an accelerator, as found when the storage was last written
  c10::ScalarType type;
  c10::Device device;
  c10::DimVector shape;
  WeakStorage storage;  // also keeps its address from being used again
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> seen;
  at::Tensor held, copy;
  at::Tensor sheet;  // where the accelerator writes `low` and `high`
  int64_t row = 0;
};

struct Call {
  std::string name, overload, node;
  const char* phase;
  Moment moment;
  bool wanted = false;               // even if all is finite
  std::vector<c10::IValue> scalars;  // by argument; None where there are tensors
  std::vector<Operand> operands;
  std::optional<c10::Stream> stream;
};

class Marks {
 public:
  bool empty() const { return !count_.load(std::memory_order_relaxed); }

  bool has(uintptr_t id) const {
    if (empty()) return false;
    std::lock_guard lock(shared_lock());
    return storages_.count(id);
  }

  void set(const Operand& operand, bool marked) {
    std::lock_guard lock(shared_lock());
    if (marked) {
      storages_.try_emplace(operand.id(), operand.storage);
    } else {
      storages_.erase(operand.id());
    }
    count_ = storages_.size();
  }

  // Forgets the storages that are gone, or all, and returns their ids.
  std::vector<uintptr_t> sweep(bool all) {
    std::vector<uintptr_t> gone;
    std::lock_guard lock(shared_lock());
    for (const auto& [id, storage] : storages_) {
      if (all || storage.expired()) gone.push_back(id);
    }
    for (uintptr_t id : gone) storages_.erase(id);
    count_ = storages_.size();
    return gone;
  }

 private:
  std::unordered_map<uintptr_t, WeakStorage> storages_;
  std::atomic<size_t> count_{0};
};

inline Marks& marks = *new Marks;

// Hands a call to Python, if it touches anything marked or made anything that is not finite.
void consider(Call& call);

}  // namespace stepscope::overflow
