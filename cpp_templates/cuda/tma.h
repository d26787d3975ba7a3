// TMA: tensor copies of a box, and bulk copies of contiguous bytes. A single thread issues each.
#pragma once

namespace tl {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// An instruction on a box with the coordinates `at`. `before` and `after` are the text around them.
#define TL_BOX_OF_RANK(rank, coordinates, operation, before, after, ...)                                               \
  if constexpr (sizeof...(at) == rank)                                                                                 \
    asm volatile(operation ".async.bulk.tensor." #rank "d" before "[%5, {" coordinates "}]" after ";"                  \
                 ::"r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]), "l"(&map), __VA_ARGS__ : "memory");
#define TL_BOX(...)                                                                                                    \
  const int c[5] = {int(at)...};                                                                                       \
  TL_BOX_OF_RANK(1, "%0", __VA_ARGS__)                                                                                 \
  TL_BOX_OF_RANK(2, "%0, %1", __VA_ARGS__)                                                                             \
  TL_BOX_OF_RANK(3, "%0, %1, %2", __VA_ARGS__)                                                                         \
  TL_BOX_OF_RANK(4, "%0, %1, %2, %3", __VA_ARGS__)                                                                     \
  TL_BOX_OF_RANK(5, "%0, %1, %2, %3, %4", __VA_ARGS__)
#define TL_MULTICAST ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
#if __CUDA_ARCH__ >= 1200  // where a load that might reach another block becomes a call
#define TL_LOAD ".shared::cta.global.mbarrier::complete_tx::bytes"
#else
#define TL_LOAD ".shared::cluster.global.mbarrier::complete_tx::bytes"
#endif

// Starts the load of one box. Its 1 to 5 coordinates come innermost first; elements outside the tensor are zeros.
// For loads and stores alike, the box starts a multiple of 16 bytes into a row and of 128 into shared memory.
template <class... Coordinates>
TL_INLINE void tma_load(void *to, const TensorMap &map, u64 *barrier, Coordinates... at) {
  TL_BOX("cp", TL_LOAD " [%6], ", ", [%7]", "r"(shared_address(to)), "r"(shared_address(barrier)))
}
// Each block of the cluster with a bit in `blocks` gets the box, and its bytes, at these offsets of its shared memory.
template <class... Coordinates>
TL_INLINE void tma_multicast(void *to, const TensorMap &map, u64 *barrier, u16 blocks, Coordinates... at) {
  TL_BOX("cp", TL_MULTICAST " [%6], ", ", [%7], %8", "r"(shared_address(to)),
         "r"(shared_address(barrier)), "h"(blocks))
}
// Starts the store of one box, at coordinates that are not negative. Elements past the tensor's end are skipped, but
// only by whole 16-byte chunks: a row that ends inside a chunk has the rest of it overwritten.
template <class... Coordinates> TL_INLINE void tma_store(const TensorMap &map, const void *from, Coordinates... at) {
  TL_BOX("cp", ".global.shared::cta.bulk_group ", ", [%6]", "r"(shared_address(from)))
}
// A store that adds each element atomically, as the map's dtype.
template <class... Coordinates> TL_INLINE void tma_add(const TensorMap &map, const void *from, Coordinates... at) {
  TL_BOX("cp.reduce", ".global.shared::cta.add.bulk_group ", ", [%6]", "r"(shared_address(from)))
}

// Loads with an im2col map. The box's rows are the pixel (x, y) of an image and those that follow it in the map's
// bounding box, on into later images. Each is read (dx, dy) further on, and is zeros if that is outside the tensor.
#define TL_IM2COL(manner, after, ...)                                                                                  \
  asm volatile("cp.async.bulk.tensor.4d" manner " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8}" after ";"              \
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(channel), "r"(x), "r"(y),       \
               "r"(image), "h"(u16(dx)), __VA_ARGS__ : "memory")
TL_INLINE void im2col_load(void *to, const TensorMap &map, u64 *barrier, int channel, int x, int y, int image, int dx,
                           int dy) {
  TL_IM2COL(".im2col" TL_LOAD, "", "h"(u16(dy)));
}
TL_INLINE void im2col_multicast(void *to, const TensorMap &map, u64 *barrier, u16 blocks, int channel, int x, int y,
                                int image, int dx, int dy) {
  TL_IM2COL(".im2col" TL_MULTICAST, ", %9", "h"(u16(dy)), "h"(blocks));
}

// The same for a bulk copy, with no map and no bounds. Its length and both addresses are multiples of 16.
TL_INLINE void bulk_load(void *to, const void *from, int bytes, u64 *barrier) {
  asm volatile("cp.async.bulk" TL_LOAD " [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}
TL_INLINE void bulk_multicast(void *to, const void *from, int bytes, u64 *barrier, u16 blocks) {
  asm volatile("cp.async.bulk" TL_MULTICAST " [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "h"(blocks) : "memory");
}
#define TL_BULK_STORE(operation, suffix)                                                                               \
  asm volatile(operation ".async.bulk.global.shared::cta.bulk_group" suffix " [%0], [%1], %2;"                         \
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory")
TL_INLINE void bulk_store(void *to, const void *from, int bytes) { TL_BULK_STORE("cp", ""); }
template <class T> TL_INLINE void bulk_add(T *to, const T *from, int bytes) {
  static_assert(is_one_of<T, float, half, bfloat16, int, u32>);
  if constexpr (is_same<T, float>) TL_BULK_STORE("cp.reduce", ".add.f32");
  else if constexpr (is_same<T, half>) TL_BULK_STORE("cp.reduce", ".add.noftz.f16");
  else if constexpr (is_same<T, bfloat16>) TL_BULK_STORE("cp.reduce", ".add.noftz.bf16");
  else TL_BULK_STORE("cp.reduce", ".add.u32");
}
#undef TL_BOX_OF_RANK
#undef TL_BOX
#undef TL_IM2COL
#undef TL_LOAD
#undef TL_MULTICAST
#undef TL_BULK_STORE

TL_INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until this thread's older groups have read their shared memory or, with `Written`, have reached global memory.
template <int Pending, bool Written = false> TL_INLINE void tma_store_wait() {
  if constexpr (Written) asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Pending) : "memory");
  else asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace tl
