#pragma once

namespace stepscope {

// Reports torch's CPU allocations from now on. False if some kinds of storage will be missed.
bool hook_cpu_allocator();

}  // namespace stepscope
