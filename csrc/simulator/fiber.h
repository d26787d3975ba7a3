// Stacks, and the switch between them. Each GPU thread is a fiber.
#pragma once

#include <cstddef>

namespace tl::sim {

// These bytes are a NaN in every float format, so that reading what nothing wrote shows in the result.
constexpr int poison = 0xff;

// Zeroed pages with inaccessible address space on both sides.
class GuardedMemory {
 public:
  GuardedMemory(size_t bytes, size_t guard_bytes);
  GuardedMemory(const GuardedMemory &) = delete;
  ~GuardedMemory();
  char *begin() const { return mapping + guard_bytes; }
  char *end() const { return begin() + bytes; }

 private:
  size_t bytes, guard_bytes;
  char *mapping;
};

// A suspended fiber: its stack pointer, under which its registers lie.
using Context = void *;

class Stack {
 public:
  // A fiber that will run `entry`, which must not return. `index` spreads the stacks over the cache's sets.
  Context start(void (*entry)(), int index);

 private:
  GuardedMemory memory{768 << 10, 64 << 10};  // a GPU thread may have 512 KiB
};

extern "C" [[gnu::visibility("hidden")]] void tl_switch_fiber(Context *save, Context resume);

}  // namespace tl::sim
