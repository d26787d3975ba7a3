// Synchronization beyond a block: clusters, the grid barrier, and programmatic dependent launch.
#pragma once

namespace tl {

TL_INLINE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
// Waits for the threads of the cluster that have not exited. The lanes of a warp may come separately.
TL_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
// Its two halves. Each thread must wait before it arrives again.
TL_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
TL_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// With no memory fence, so it publishes only the mbarriers that `barrier_init_fence` has.
TL_INLINE void sync_cluster_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory"); }

// One vectorized copy from this block's shared memory to the offset of `to` in another block's.
template <int Count, class T> TL_INLINE void copy_to_block(T *to, const T *from, int block) {
  T *remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(to), "r"(block));
  move<Count * sizeof(T)>(remote, from);
}
// Makes such copies visible to a block that sees this thread's next arrival.
TL_INLINE void cluster_fence() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

// Arrives on the mbarrier at the same offset in another block. That hands over shared memory for a multicast to fill,
// but publishes no global writes: a fence across the cluster would slow every iteration of a pipelined loop.
TL_INLINE void barrier_arrive_in(u64 *barrier, int block) {
  asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}"
               ::"r"(shared_address(barrier)), "r"(block) : "memory");
}
// Copies one word to another block, as one arrival on its mbarrier. The phase also waits for the bytes, so no fence is needed.
template <class T> TL_INLINE void send_to_block(T *to, const T *from, u64 *barrier, int block) {
  u32 word;
  move<sizeof word>(&word, from);
  asm volatile("{.reg .b32 at, full; mapa.shared::cluster.u32 at, %0, %3; mapa.shared::cluster.u32 full, %2, %3;\n"
               "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [full], 4;\n"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [at], %1, [full];}"
               ::"r"(shared_address(to)), "r"(word), "r"(shared_address(barrier)), "r"(block) : "memory");
}
TL_INLINE void barrier_wait_in_cluster(u64 *barrier, int parity) { barrier_wait(barrier, parity); }

// The driver lends each cooperative launch a workspace. Its second word is a counter, whose low 31 bits start at zero.
TL_INLINE u64 grid_counter() {
  u32 high, low;
  asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
  return (u64(high) << 32 | low) + sizeof(u32);
}

// The blocks' increments add up to 2**31. So the last to arrive flips the top bit, and the counter needs no reset.
TL_INLINE void sync_grid() {
  constexpr u32 top_bit = 1u << 31;
  sync_block();
  if (thread_index() == 0) {
    const u32 others = gridDim.x * gridDim.y * gridDim.z - 1;
    const u32 share = blockIdx.x | blockIdx.y | blockIdx.z ? 1 : top_bit - others;
    const u64 counter = grid_counter();
    u32 before, now;
    asm volatile("atom.release.gpu.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(share) : "memory");
    do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
    while ((before ^ now) < top_bit);
  }
  sync_block();
}

// A dependent launch may start once every block of the kernel before it has triggered or exited, and its `pdl_sync`
// waits for that kernel's end.
TL_INLINE void pdl_sync() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
TL_INLINE void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

}  // namespace tl
