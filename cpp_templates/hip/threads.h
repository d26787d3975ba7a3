// Kernels, threads, waves, block barriers and plain memory, on clang's builtins alone.
#pragma once

// Attributes are spelt out, since HIP's macros for them may or may not be there.
#define TL_INLINE __attribute__((device, always_inline)) inline
#define TL_LAMBDA __attribute__((always_inline))
// A count of resident blocks is ignored: clang could honour it only by spilling.
#define TL_KERNEL(threads, ...) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads)))
#define TL_GRID_CONSTANT const
#define TL_UNSET = {}
// Opens a block in which clang may fuse neither a product with a sum, nor two conversions.
#define TL_UNFUSED _Pragma("clang fp contract(off)")
// These two are for the simulator: the Python line that is running, and a kernel's entry point.
#define TL_LINE(python_line)
#define TL_EXPORT(kernel)

namespace tl {

// Blocks are always launched with one axis of threads.
TL_INLINE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
TL_INLINE int block_threads() { return __builtin_amdgcn_workgroup_size_x(); }
template <int Axis> TL_INLINE int block_index() {
  if constexpr (Axis == 0) return __builtin_amdgcn_workgroup_id_x();
  else return Axis == 1 ? __builtin_amdgcn_workgroup_id_y() : __builtin_amdgcn_workgroup_id_z();
}
// AMD hardware measures a grid in threads.
template <int Axis = 0> TL_INLINE int grid_extent() {
  if constexpr (Axis == 0) return __builtin_amdgcn_grid_size_x() / block_threads();
  else return Axis == 1 ? __builtin_amdgcn_grid_size_y() : __builtin_amdgcn_grid_size_z();
}

// A bit for each lane of a wave.
#if TL_GFX < 0x1000
using Lanes = u64;
#else
using Lanes = u32;
#endif
constexpr Lanes all_lanes = ~Lanes(0);
constexpr int warp_size() { return 8 * sizeof(Lanes); }

TL_INLINE char *shared_memory() {
  extern __attribute__((shared, aligned(16))) char storage[];
  return storage;
}

// An index into shared memory or registers that the compiler could not bound. The simulator checks 0 <= index < extent.
template <class Index> TL_INLINE Index in_range(Index index, int extent) { return index; }

// Only NVIDIA's compiler needs values hidden from it.
template <class T> TL_INLINE T opaque(T x) { return x; }

// One load and one store of 1, 2, 4, 8 or 16 bytes. Both addresses are multiples of that size.
template <int Bytes> TL_INLINE void move(void *to, const void *from) {
  if constexpr (Bytes >= 8) {
    using Words = u32 __attribute__((ext_vector_type(Bytes / 4)));
    *static_cast<Words *>(to) = *static_cast<const Words *>(from);
  } else if constexpr (Bytes == 4) *static_cast<u32 *>(to) = *static_cast<const u32 *>(from);
  else if constexpr (Bytes == 2) *static_cast<u16 *>(to) = *static_cast<const u16 *>(from);
  else *static_cast<u8 *>(to) = *static_cast<const u8 *>(from);
}

// These hints are left out.
TL_INLINE void prefetch_l1(const void *) {}
TL_INLINE void prefetchu_l1(const void *) {}
template <bool EvictLast = false> TL_INLINE void prefetch_l2(const void *) {}

// The barrier itself orders no memory.
TL_INLINE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Wave operations. Lanes run in lockstep, so a mask only picks among those that are active.
TL_INLINE void sync_warp(Lanes mask = all_lanes) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
TL_INLINE u32 shuffle_word(u32 word, int lane, Lanes mask = all_lanes) {
  return __builtin_amdgcn_ds_bpermute((lane & (warp_size() - 1)) * 4, word);
}
// Fixed patterns need no register of addresses, and DPP's do not go through the LDS unit at all.
TL_INLINE u32 shuffle_word_xor(u32 word, int bits, Lanes mask = all_lanes) {
  constexpr int swap_neighbours = 0b10'11'00'01, swap_pairs = 0b01'00'11'10, rotate_row_by_8 = 0x128;
  if (__builtin_constant_p(bits)) {
    if (bits == 1) return __builtin_amdgcn_update_dpp(0u, word, swap_neighbours, 0xf, 0xf, true);
    if (bits == 2) return __builtin_amdgcn_update_dpp(0u, word, swap_pairs, 0xf, 0xf, true);
    if (bits == 4) return __builtin_amdgcn_ds_swizzle(word, 4 << 10 | 31);
    if (bits == 8) return __builtin_amdgcn_update_dpp(0u, word, rotate_row_by_8, 0xf, 0xf, true);
    if (bits == 16) return __builtin_amdgcn_ds_swizzle(word, 16 << 10 | 31);
  }
  return shuffle_word(word, thread_index() ^ bits);
}
TL_INLINE u32 shuffle_word_up(u32 word, int delta, Lanes mask = all_lanes) {
  const int lane = thread_index() % warp_size(), source = lane - (delta & (warp_size() - 1));
  return shuffle_word(word, source < 0 ? lane : source);
}
TL_INLINE u32 shuffle_word_down(u32 word, int delta, Lanes mask = all_lanes) {
  const int lane = thread_index() % warp_size(), source = lane + (delta & (warp_size() - 1));
  return shuffle_word(word, source >= warp_size() ? lane : source);
}
// A bit for each lane that votes true, and for each that has this lane's 32 or 64 bits.
TL_INLINE Lanes ballot(bool vote, Lanes mask = all_lanes) { return __builtin_amdgcn_ballot_w64(vote) & mask; }
template <class Bits> TL_INLINE Lanes match_bits(Bits bits, Lanes mask = all_lanes) {
  Lanes same = 0;
  for (Lanes left = ballot(true, mask); left;) {  // an iteration for each distinct value
    const int first = __builtin_ctzll(left);
    u64 theirs = shuffle_word(u32(bits), first);
    if constexpr (sizeof(Bits) == 8) theirs |= u64(shuffle_word(bits >> 32, first)) << 32;
    const Lanes holders = ballot(bits == Bits(theirs), mask);
    if (bits == Bits(theirs)) same = holders;
    left &= (left - 1) & ~holders;
  }
  return same;
}

// Clang's buffered printf (-mprintf-kind=buffered) calls this for room, and gets null if there is none. The runtime
// passes the buffer as the tenth hidden argument, and prints it once the kernel has ended.
extern "C" TL_INLINE __attribute__((address_space(1))) char *__printf_alloc(u32 bytes) {
  struct Header { u32 used, size; };
  Header *buffer = ((Header *const *)__builtin_amdgcn_implicitarg_ptr())[9];
  for (u32 used = 0; sizeof(Header) + used + bytes <= buffer->size;)
    if (__hip_atomic_compare_exchange_weak(&buffer->used, &used, used + bytes, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                           __HIP_MEMORY_SCOPE_AGENT))
      return (__attribute__((address_space(1))) char *)(buffer + 1) + used;
  return nullptr;
}
// A macro, since clang copies the strings for %s only if it sees the format as a literal. And clang emits an inline
// function only if the source names it first.
#define print(...) printed(&tl::__printf_alloc, __builtin_printf(__VA_ARGS__))
TL_INLINE void printed(decltype(&__printf_alloc), int) {}

// These stop the kernel with no message, since the runtime prints only for a kernel that ends.
#if TL_GFX >> 4 == 0x110
// Here a trap is several instructions. After emitting those, clang 22 leaves the rest of the function unfinished.
__attribute__((device, noinline)) inline void trap(const char *) { __builtin_trap(); }
#else
TL_INLINE void trap(const char *) { __builtin_trap(); }
#endif
TL_INLINE void fail_assertion(const char *message, const char *file, int line) { trap(message); }

}  // namespace tl
