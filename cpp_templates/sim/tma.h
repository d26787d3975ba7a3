// The simulator's version of cuda/tma.h.
#pragma once

namespace tl {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class... Coordinates>
TL_INLINE void tma_load(void *to, const TensorMap &map, u64 *barrier, Coordinates... at) {
  const int coordinates[] = {int(at)...};
  sim::tma_load(to, &map, barrier, coordinates, sizeof...(at));
}
template <class... Coordinates>
TL_INLINE void tma_multicast(void *to, const TensorMap &map, u64 *barrier, u16 blocks, Coordinates... at) {
  const int coordinates[] = {int(at)...};
  sim::tma_multicast(to, &map, barrier, blocks, coordinates, sizeof...(at));
}
TL_INLINE void im2col_multicast(void *to, const TensorMap &map, u64 *barrier, u16 blocks, int channel, int x, int y,
                                int image, int dx, int dy) {
  const int coordinates[] = {channel, x, y, image}, offsets[] = {dx, dy};
  sim::tma_im2col(to, &map, barrier, blocks, coordinates, offsets);
}
TL_INLINE void im2col_load(void *to, const TensorMap &map, u64 *barrier, int channel, int x, int y, int image, int dx,
                           int dy) {
  im2col_multicast(to, map, barrier, 1 << sim::cluster_rank(), channel, x, y, image, dx, dy);
}
template <class... Coordinates> TL_INLINE void tma_store(const TensorMap &map, const void *from, Coordinates... at) {
  const int coordinates[] = {int(at)...};
  sim::tma_store(&map, from, coordinates, sizeof...(at));
}
template <class... Coordinates> TL_INLINE void tma_add(const TensorMap &map, const void *from, Coordinates... at) {
  const int coordinates[] = {int(at)...};
  sim::tma_add(&map, from, coordinates, sizeof...(at));
}

TL_INLINE void bulk_load(void *to, const void *from, int bytes, u64 *barrier) {
  sim::bulk_multicast(to, from, bytes, barrier, 1 << sim::cluster_rank());
}
TL_INLINE void bulk_multicast(void *to, const void *from, int bytes, u64 *barrier, u16 blocks) {
  sim::bulk_multicast(to, from, bytes, barrier, blocks);
}
TL_INLINE void bulk_store(void *to, const void *from, int bytes) { sim::bulk_store(to, from, bytes); }
template <class T> TL_INLINE void bulk_add(T *to, const T *from, int bytes) {
  static_assert(is_one_of<T, float, half, bfloat16, int, u32>);
  using sim::Format;
  constexpr Format narrow = is_same<T, half> ? Format::f16 : Format::bf16;
  sim::bulk_add(to, from, bytes, is_narrow<T> ? narrow : is_float<T> ? Format::f32 : Format::s32);
}

TL_INLINE void tma_store_commit() { sim::tma_store_commit(); }
template <int Pending, bool Written = false> TL_INLINE void tma_store_wait() { sim::tma_store_wait(Pending, Written); }

}  // namespace tl
