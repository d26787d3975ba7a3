#include "fiber.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

// The switch saves only the registers that a call must preserve.
#if defined(__x86_64__)
constexpr int frame_words = 8, return_address_word = 6;
asm(R"(
  .pushsection .text
  .globl tl_switch_fiber
  .hidden tl_switch_fiber
  .type tl_switch_fiber, @function
tl_switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr int frame_words = 20, return_address_word = 11;
asm(R"(
  .pushsection .text
  .balign 4
  .globl tl_switch_fiber
  .hidden tl_switch_fiber
  .type tl_switch_fiber, %function
tl_switch_fiber:
  sub sp, sp, 160
  stp x19, x20, [sp];      stp x21, x22, [sp, 16];  stp x23, x24, [sp, 32];  stp x25, x26, [sp, 48]
  stp x27, x28, [sp, 64];  stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96];    stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp];      ldp x21, x22, [sp, 16];  ldp x23, x24, [sp, 32];  ldp x25, x26, [sp, 48]
  ldp x27, x28, [sp, 64];  ldp x29, x30, [sp, 80]
  ldp d8, d9, [sp, 96];    ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  add sp, sp, 160
  ret
  .popsection
)");
#else
#error "The simulator runs on x86-64 and aarch64."
#endif

namespace tl::sim {

GuardedMemory::GuardedMemory(size_t bytes, size_t guard_bytes) : bytes(bytes), guard_bytes(guard_bytes) {
  constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  mapping = static_cast<char *>(mmap(nullptr, bytes + 2 * guard_bytes, PROT_NONE, flags, -1, 0));
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  if (mprotect(begin(), bytes, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping, bytes + 2 * guard_bytes);
    throw std::bad_alloc();
  }
}

GuardedMemory::~GuardedMemory() { munmap(mapping, bytes + 2 * guard_bytes); }

Stacks::Stacks(int count, bool guarded) : count(count), memory(count * stack_bytes, guard_bytes) {
  madvise(memory.begin(), count * stack_bytes, MADV_NOHUGEPAGE);  // only the top of each is ever touched
  for (int i = 1; guarded && i < count; ++i) mprotect(memory.begin() + i * stack_bytes, guard_bytes, PROT_NONE);
}

Context Stacks::start(void (*entry)(), int index) {
  constexpr int fragment_bytes = 2048;  // twice a thread's registers
  const int stagger = index % 64 * 320;  // spreads the stacks over the cache's sets
  void **frame = reinterpret_cast<void **>(memory.begin() + (index + 1) * stack_bytes - stagger) - frame_words;
  std::memset(reinterpret_cast<char *>(frame) - fragment_bytes, poison, fragment_bytes);
  std::memset(frame, 0, frame_words * sizeof(void *));
  frame[return_address_word] = reinterpret_cast<void *>(entry);
  return frame;
}

}  // namespace tl::sim
