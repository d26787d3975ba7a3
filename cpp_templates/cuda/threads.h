// Kernels, threads, warps, block barriers and plain memory.
#pragma once

#define TL_INLINE __device__ __forceinline__
#define TL_LAMBDA
#define TL_KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__)
#define TL_GRID_CONSTANT const __grid_constant__
// A variable starts with some value, or ptxas may confuse it with one that a loop copies into it for the next iteration.
#define TL_UNSET = {}
// These two are for the simulator: the Python line that is running, and a kernel's entry point.
#define TL_LINE(python_line)
#define TL_EXPORT(kernel)

namespace tl {

// Blocks are always launched with one axis of threads.
TL_INLINE int thread_index() {
  __builtin_assume(threadIdx.x < 1024);  // which spares signed divisions their corrections
  return threadIdx.x;
}
template <int Axis> TL_INLINE int block_index() {
  const int index = Axis == 0 ? blockIdx.x : Axis == 1 ? blockIdx.y : blockIdx.z;
  __builtin_assume(index >= 0);  // likewise
  return index;
}
TL_INLINE int grid_extent() { return gridDim.x; }
TL_INLINE constexpr int warp_size() { return 32; }

TL_INLINE char *shared_memory() {
  extern __shared__ __align__(1024) char storage[];
  return storage;
}
TL_INLINE u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// An index into shared memory or registers that the compiler could not bound. The simulator checks 0 <= index < extent.
template <class Index> TL_INLINE Index in_range(Index index, int extent) { return index; }

// Returns its argument, but hides the value from the optimizer.
template <class T> TL_INLINE T opaque(T x) {
  if constexpr (sizeof(T) == 8) {
    asm("mov.b64 %0, %1;" : "=l"(x) : "l"(x));
    return x;
  } else {
    int word;
    asm("mov.b32 %0, %1;" : "=r"(word) : "r"(int(x)));
    return T(word);
  }
}

TL_INLINE u64 as_integer(uint2 words) { return words.x | u64(words.y) << 32; }
TL_INLINE __uint128_t as_integer(uint4 words) {
  return as_integer(uint2{words.x, words.y}) | __uint128_t(as_integer(uint2{words.z, words.w})) << 64;
}
// NVVM takes a struct apart, and may fail to join its words again. It cannot split a store of one integer.
template <class Words> TL_INLINE void store_words(void *to, Words words) {
  if (__isGlobal(to)) *static_cast<decltype(as_integer(words)) *>(to) = as_integer(words);
  else *static_cast<Words *>(to) = words;
}

// One load and one store of 1, 2, 4, 8 or 16 bytes. Both addresses are multiples of that size.
template <int Bytes> TL_INLINE void move(void *to, const void *from) {
  if constexpr (Bytes == 16) store_words(to, *static_cast<const uint4 *>(from));
  else if constexpr (Bytes == 8) store_words(to, *static_cast<const uint2 *>(from));
  else if constexpr (Bytes == 4) *static_cast<u32 *>(to) = *static_cast<const u32 *>(from);
  else if constexpr (Bytes == 2) *static_cast<u16 *>(to) = *static_cast<const u16 *>(from);
  else *static_cast<u8 *>(to) = *static_cast<const u8 *>(from);
}

// Hints that fetch a line of global memory into a cache.
TL_INLINE void prefetch_l1(const void *at) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(at)));
}
TL_INLINE void prefetchu_l1(const void *at) { asm volatile("prefetchu.L1 [%0];" ::"l"(at)); }
template <bool EvictLast = false> TL_INLINE void prefetch_l2(const void *at) {
  const u64 address = __cvta_generic_to_global(at);
#ifdef TL_TURING
  constexpr bool has_priorities = false;
#else
  constexpr bool has_priorities = true;
#endif
  if constexpr (EvictLast && has_priorities) asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(address));
  else asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

TL_INLINE void sync_block() { __syncthreads(); }
// A named barrier, 1 to 15, for `threads` threads in whole warps.
TL_INLINE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
// Counts towards that barrier, without waiting.
TL_INLINE void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

using Lanes = u32;  // a bit for each lane of a warp
constexpr Lanes all_lanes = ~0u;

// Warp operations. Every lane in `mask` takes part, less those that have exited or that a short last warp lacks.
TL_INLINE void sync_warp(Lanes mask = all_lanes) { __syncwarp(mask); }
TL_INLINE u32 shuffle_word(u32 word, int lane, Lanes mask = all_lanes) { return __shfl_sync(mask, word, lane); }
TL_INLINE u32 shuffle_word_xor(u32 word, int bits, Lanes mask = all_lanes) { return __shfl_xor_sync(mask, word, bits); }
#ifndef TL_TURING
template <bool Smallest> TL_INLINE int redux(int word) {
  if constexpr (Smallest) asm volatile("redux.sync.min.s32 %0, %0, 0xffffffff;" : "+r"(word));
  else asm volatile("redux.sync.max.s32 %0, %0, 0xffffffff;" : "+r"(word));
  return word;
}
#endif
TL_INLINE u32 shuffle_word_up(u32 word, int delta, Lanes mask = all_lanes) { return __shfl_up_sync(mask, word, delta); }
TL_INLINE u32 shuffle_word_down(u32 word, int delta, Lanes mask = all_lanes) {
  return __shfl_down_sync(mask, word, delta);
}
// A bit for each lane that votes true, and for each that has this lane's 32 or 64 bits.
TL_INLINE Lanes ballot(bool vote, Lanes mask = all_lanes) { return __ballot_sync(mask, vote); }
template <class Bits> TL_INLINE Lanes match_bits(Bits bits, Lanes mask = all_lanes) {
  return __match_any_sync(mask, bits);
}

template <class... Values> TL_INLINE void print(const char *format, Values... values) { printf(format, values...); }
// Stops the kernel with no message: a call anywhere in a kernel makes ptxas serialise its WGMMA.
TL_INLINE void trap(const char *) { __trap(); }
#if defined(NDEBUG) && !defined(__CUDACC_RTC__)  // under which the C library leaves it out
extern "C" __host__ __device__ void __assert_fail(const char *, const char *, unsigned, const char *) noexcept;
#endif
// Stops the kernel. The driver prints the message.
TL_INLINE void fail_assertion(const char *message, const char *file, int line) {
#ifdef __CUDACC_RTC__
  __assertfail(message, file, line, "kernel", sizeof(char));
#else
  __assert_fail(message, file, line, "kernel");
#endif
}

// setmaxnreg: moves registers between the warpgroups of a block. A whole warpgroup takes part.
template <int Count> TL_INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }
template <int Count> TL_INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }

}  // namespace tl
