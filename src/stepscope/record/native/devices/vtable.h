// Replaces one virtual function of a class that another library implements (Itanium C++ ABI).
// The slot comes from the vendor's own header, so it is right for whichever release is installed.
#pragma once

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace stepscope::devices {

// A method is called like a plain function that takes `this` first.
template <class Method>
struct AsFunction;
template <class Result, class Class, class... Arguments>
struct AsFunction<Result (Class::*)(Arguments...)> {
  using type = Result (*)(void*, Arguments...);
};
template <class Result, class Class, class... Arguments>
struct AsFunction<Result (Class::*)(Arguments...) const> {
  using type = Result (*)(void*, Arguments...);
};

template <class Method>
size_t slot_of(Method method) {
  struct {
    uintptr_t pointer;
    ptrdiff_t adjustment;
  } parts;
  static_assert(sizeof parts == sizeof method);
  std::memcpy(&parts, &method, sizeof parts);
#if defined(__aarch64__)  // Arm keeps the "virtual" bit in the adjustment
  const bool plain_virtual = parts.adjustment == 1;
#else
  const bool plain_virtual = (parts.pointer & 1) && parts.adjustment == 0;
#endif
  if (!plain_virtual) throw std::runtime_error("the allocator's class has an unknown layout");
  return parts.pointer / sizeof(void*);
}

// Whether the loader made this page read-only after relocating it.
inline bool is_sealed(uintptr_t page, uintptr_t page_size) {
  uintptr_t range[] = {page, page + page_size};
  return dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        const auto* range = static_cast<uintptr_t*>(data);
        for (int i = 0; i < library->dlpi_phnum; ++i) {
          const auto& header = library->dlpi_phdr[i];
          const uintptr_t begin = library->dlpi_addr + header.p_vaddr;
          if (header.p_type == PT_GNU_RELRO && begin < range[1] &&
              range[1] <= begin + header.p_memsz) {
            return 1;
          }
        }
        return 0;
      },
      range);
}

// `original` is set before any thread can reach `replacement`.
template <class Method>
void replace_virtual(void* object, Method method, typename AsFunction<Method>::type replacement,
                     typename AsFunction<Method>::type& original) {
  using Function = typename AsFunction<Method>::type;
  Function* slot = *static_cast<Function**>(object) + slot_of(method);
  if (original) return;

  const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  const uintptr_t page = reinterpret_cast<uintptr_t>(slot) & ~(page_size - 1);
  const bool sealed = is_sealed(page, page_size);
  if (sealed && mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ | PROT_WRITE)) {
    throw std::runtime_error("the system forbids changing the allocator's virtual table");
  }
  original = *slot;
  __atomic_store_n(slot, replacement, __ATOMIC_RELEASE);
  if (sealed) mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ);
}

}  // namespace stepscope::devices
