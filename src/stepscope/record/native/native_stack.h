// The C and C++ frames of an allocation, for those who ask: unwinding takes microseconds.
#pragma once

#include <cstdint>

namespace stepscope {

void set_native_depth(int frames);

// The number of the text that lists the caller's frames, or 0. Call it without the recording's
// lock: it takes the dynamic loader's, under which a library's constructors may allocate.
uint32_t native_stack();

}  // namespace stepscope
