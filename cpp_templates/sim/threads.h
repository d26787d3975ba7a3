// The simulator's version of cuda/threads.h and hip/threads.h.
#pragma once

#include "calls.h"

// g++ does not show the race checker what a call returns or takes by value, so everything is inlined.
#define TL_INLINE inline __attribute__((always_inline))
#define TL_LAMBDA __attribute__((always_inline))
#define TL_GRID_CONSTANT const
#define TL_UNSET  // the stack's poison shows a read that comes before any write
#define TL_LINE(python_line) ::tl::sim::mark_line(::tl::sim::thread_progress(), __LINE__)

// TL_EXPORT follows its kernel, and finds the launch bounds under the counter's previous value.
#define TL_KERNEL(...)                                                                                                 \
  template <> constexpr ::tl::sim::LaunchBounds tl::sim::bounds<__COUNTER__>{__VA_ARGS__};                             \
  __attribute__((noinline)) static
#define TL_EXPORT(kernel)                                                                                              \
  extern "C" const ::tl::sim::Kernel tl_kernel_##kernel{                                                               \
      [](void **arguments) { ::tl::sim::call(kernel, arguments); }, ::tl::sim::bounds<__COUNTER__ - 1>,                \
      ::tl::sim::gfx, __ehdr_start, _end};

// The linker defines these.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

// Under -fsanitize-coverage=trace-pc, g++ calls this in every basic block.
extern "C" __attribute__((used, visibility("hidden"), no_sanitize_coverage, no_sanitize_thread)) inline void
__sanitizer_cov_trace_pc() {
  static tl::u16 count;
  if (!++count) tl::sim::poll();
}

namespace tl::sim {

#ifdef TL_GFX
constexpr int gfx = TL_GFX;
#else
constexpr int gfx = 0;
#endif

__attribute__((no_sanitize_thread, no_sanitize_coverage, noinline, visibility("hidden"))) inline void
mark_line(Progress *progress, int line) {
  progress->line = line;
  if (!++progress->lines_run) poll();
}

template <int Counter> constexpr auto bounds = nullptr;

template <int... Index> struct Indices {};
// The arguments lie in the host's memory, which the checks must not see.
template <class... Parameters, int... Index>
__attribute__((no_sanitize_thread, noinline)) void call(void (*kernel)(Parameters...), void **arguments,
                                                        Indices<Index...>) {
  kernel(*static_cast<Parameters *>(arguments[Index])...);
}
template <class... Parameters> TL_INLINE void call(void (*kernel)(Parameters...), void **arguments) {
  call(kernel, arguments, Indices<__integer_pack(int(sizeof...(Parameters)))...>{});
}

template <int Bytes> struct alignas(Bytes) Chunk {
  u8 bytes[Bytes];
};

}  // namespace tl::sim

namespace tl {

TL_INLINE int thread_index() { return sim::thread_index(); }
template <int Axis> TL_INLINE int block_index() { return sim::block_index(Axis); }
TL_INLINE int grid_extent() { return sim::grid_blocks(0); }

#if defined(TL_GFX) && TL_GFX < 0x1000
using Lanes = u64;
#else
using Lanes = u32;
#endif
constexpr Lanes all_lanes = ~Lanes(0);
TL_INLINE constexpr int warp_size() { return 8 * sizeof(Lanes); }

TL_INLINE char *shared_memory() { return sim::shared_memory(); }
TL_INLINE u32 shared_address(const void *pointer) { return sim::shared_address(pointer); }

template <class Index> TL_INLINE Index in_range(Index index, int extent) {
  if (u64(index) >= u64(extent)) sim::report_index(index, extent);
  return index;
}

template <class T> TL_INLINE T opaque(T x) { return x; }

template <int Bytes> TL_INLINE void move(void *to, const void *from) {
  if (u64(to) % Bytes) sim::report_misaligned(to, Bytes);
  if (u64(from) % Bytes) sim::report_misaligned(from, Bytes);
  *static_cast<sim::Chunk<Bytes> *>(to) = *static_cast<const sim::Chunk<Bytes> *>(from);
}

TL_INLINE void prefetch_l1(const void *) {}
TL_INLINE void prefetchu_l1(const void *) {}
template <bool EvictLast = false> TL_INLINE void prefetch_l2(const void *) {}

TL_INLINE void sync_block() { sim::sync_block(); }
TL_INLINE void sync_threads(int id, int threads) { sim::sync_threads(id, threads); }
TL_INLINE void arrive_threads(int id, int threads) { sim::arrive_threads(id, threads); }

TL_INLINE void sync_warp(Lanes mask = all_lanes) { sim::sync_warp(mask); }
TL_INLINE u32 shuffle_word(u32 word, int lane, Lanes mask = all_lanes) {
  return sim::shuffle(word, lane & (warp_size() - 1), mask);
}
TL_INLINE u32 shuffle_word_xor(u32 word, int bits, Lanes mask = all_lanes) {
  return shuffle_word(word, thread_index() ^ bits, mask);
}
template <bool Smallest> TL_INLINE int redux(int word) {
  for (int bit = 1; bit < 32; bit *= 2) {
    const int other = shuffle_word_xor(word, bit);
    word = (other < word) == Smallest ? other : word;
  }
  return word;
}
TL_INLINE u32 shuffle_word_up(u32 word, int delta, Lanes mask = all_lanes) {
  const int last = warp_size() - 1, lane = thread_index() & last, source = lane - (delta & last);
  return shuffle_word(word, source < 0 ? lane : source, mask);
}
TL_INLINE u32 shuffle_word_down(u32 word, int delta, Lanes mask = all_lanes) {
  const int last = warp_size() - 1, lane = thread_index() & last, source = lane + (delta & last);
  return shuffle_word(word, source > last ? lane : source, mask);
}
TL_INLINE Lanes ballot(bool vote, Lanes mask = all_lanes) { return sim::ballot(vote, mask); }
template <class Bits> TL_INLINE Lanes match_bits(Bits bits, Lanes mask = all_lanes) { return sim::match(bits, mask); }

template <class... Values> TL_INLINE void print(const char *format, Values... values) { sim::print(format, values...); }
TL_INLINE void trap(const char *message) { sim::report_assertion(message); }
TL_INLINE void fail_assertion(const char *message, const char *file, int line) { sim::report_assertion(message); }

template <int Count> TL_INLINE void grow_registers() { sim::set_registers(Count, true); }
template <int Count> TL_INLINE void shrink_registers() { sim::set_registers(Count, false); }

}  // namespace tl
