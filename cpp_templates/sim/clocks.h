// The simulator's version of cuda/clocks.h. Time passes only when it is read.
#pragma once

namespace tl {

__attribute__((no_sanitize_thread, noinline, visibility("hidden"))) inline u32 sm_cycles() {
  static u32 now;
  return __atomic_add_fetch(&now, 1, __ATOMIC_RELAXED);
}
TL_INLINE u32 gpu_nanoseconds() { return sm_cycles(); }
TL_INLINE u32 sm_index() { return 0; }
template <int Axis> TL_INLINE u32 grid_blocks() { return sim::grid_blocks(Axis); }

TL_INLINE void store_pair_if(bool wanted, u32 *to, u32 first, u32 second) {
  if (wanted) to[0] = first, to[1] = second;
}
template <class T> TL_INLINE void await_value(T) {}

}  // namespace tl
