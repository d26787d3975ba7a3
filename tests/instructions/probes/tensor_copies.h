#pragma once

// Shared memory starts as `out` does, and ends up there.
template <class... Coordinates>
TL_INLINE void load_box(char *out, int bytes, const TensorMap &map, int offset, int box_bytes, Coordinates... at) {
  u64 *barrier = shared_array<u64>(bytes);
  copy_bytes(shared_memory(), out, bytes);
  if (thread_index() == 0) barrier_init(barrier, 1), barrier_init_fence();
  proxy_fence();
  sync_block();
  if (thread_index() == 0) {
    barrier_arrive_expect(barrier, box_bytes);
    tma_load(shared_memory() + offset, map, barrier, at...);
  }
  barrier_wait(barrier, 0);
  copy_bytes(out, shared_memory(), bytes);
}

// Shared memory starts as `image`. Its box is spoilt as soon as the wait allows.
template <class... Coordinates>
TL_INLINE void store_box(const char *image, int bytes, const TensorMap &map, int offset, Coordinates... at) {
  copy_bytes(shared_memory(), image, bytes);
  proxy_fence();
  sync_block();
  if (thread_index() != 0) return;
  tma_store(map, shared_memory() + offset, at...);
  tma_store_commit();
  tma_store_wait<0>();
  for (int i = offset; i < bytes; i += 16) shared_memory()[i] = 0;
  tma_store_wait<0, true>();
}
