// What the profiler's instrumentation needs.
#pragma once

namespace tl {

// ptxas reads the 32-bit clock into a uniform register, which takes longer.
TL_INLINE u32 sm_cycles() {
  u64 now;
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(now));
  return now;
}
// The same on every SM. It may move in steps of a microsecond.
TL_INLINE u32 gpu_nanoseconds() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}
TL_INLINE u32 sm_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}
template <int Axis> TL_INLINE u32 grid_blocks() { return Axis == 0 ? gridDim.x : Axis == 1 ? gridDim.y : gridDim.z; }

// Predicated, since a branch would cut the code around it in two.
TL_INLINE void store_pair_if(bool wanted, u32 *to, u32 first, u32 second) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.cs.v2.u32 [%1], {%2, %3};}"
               ::"r"(u32(wanted)), "l"(__cvta_generic_to_global(to)), "r"(first), "r"(second));
}

// Stalls until the value has arrived in its register. ptxas drops any use that has no effect, and an event is harmless.
template <class T> TL_INLINE void await_value(T value) {
  u32 word = 0;
  move<sizeof(T) < 4 ? sizeof(T) : 4>(&word, &value);
  asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 1; @p pmevent 0;}" ::"r"(word));
}

}  // namespace tl
