// The simulator's version of cuda/grid.h.
#pragma once

namespace tl {

TL_INLINE int cluster_rank() { return sim::cluster_rank(); }
TL_INLINE void sync_cluster() { sim::sync_cluster(); }
TL_INLINE void sync_cluster_relaxed() { sim::sync_cluster(); }
TL_INLINE void cluster_arrive() { sim::cluster_arrive(); }
TL_INLINE void cluster_wait() { sim::cluster_wait(); }
template <int Count, class T> TL_INLINE void copy_to_block(T *to, const T *from, int block) {
  sim::copy_to_block(to, from, Count * sizeof(T), block);
}
TL_INLINE void cluster_fence() {}
TL_INLINE void barrier_arrive_in(u64 *barrier, int block) { sim::barrier_arrive_in(barrier, block); }
template <class T> TL_INLINE void send_to_block(T *to, const T *from, u64 *barrier, int block) {
  sim::copy_to_block(to, from, sizeof(T), block);
  sim::barrier_arrive_in(barrier, block);
}
TL_INLINE void barrier_wait_in_cluster(u64 *barrier, int parity) { sim::barrier_wait(barrier, parity); }

TL_INLINE void sync_grid() { sim::sync_grid(); }

// Kernels are simulated one after another.
TL_INLINE void pdl_sync() {}
TL_INLINE void pdl_trigger() {}

}  // namespace tl
