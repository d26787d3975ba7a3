// Copies that run beside the threads (cp.async and TMA), and the mbarriers and fences that order them.
#pragma once

namespace tl {

// Starts a copy of 4, 8 or 16 aligned bytes from global to shared memory. Unless `inside`, it reads nothing and writes zeros.
template <int Bytes> TL_INLINE void cp_async(void *to, const void *from, bool inside = true) {
  if constexpr (Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(inside ? 16 : 0)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(Bytes),
                 "r"(inside ? Bytes : 0)
                 : "memory");
}
TL_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> TL_INLINE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

// An mbarrier is a u64 in shared memory.
TL_INLINE void barrier_init(u64 *barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
TL_INLINE void barrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
TL_INLINE void barrier_arrive(u64 *barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
TL_INLINE void barrier_arrive_expect(u64 *barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
// Returns once the phase with this parity is over.
TL_INLINE void barrier_wait(u64 *barrier, int parity) {
  asm volatile("{.reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra AGAIN;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Orders this thread's ordinary shared-memory writes before later TMA and WGMMA accesses.
TL_INLINE void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Starts the load of one box. Its 1 to 5 coordinates come innermost first; elements outside the tensor are zeros.
// For loads and stores alike, the box starts a multiple of 16 bytes into a row and of 128 into shared memory.
template <class... Coordinates> TL_INLINE void tma_load(void *to, const TensorMap &map, u64 *barrier, Coordinates... at) {
  const int c[5] = {int(at)...};
#define TL_TMA_LOAD(rank, coordinates)                                                                                 \
  if constexpr (sizeof...(at) == rank)                                                                                 \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {"    \
                 coordinates "}], [%2];" ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)),           \
                 "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
  TL_TMA_LOAD(1, "%3")
  TL_TMA_LOAD(2, "%3, %4")
  TL_TMA_LOAD(3, "%3, %4, %5")
  TL_TMA_LOAD(4, "%3, %4, %5, %6")
  TL_TMA_LOAD(5, "%3, %4, %5, %6, %7")
#undef TL_TMA_LOAD
}

// Starts the store of one box, at coordinates that are not negative. Elements past the tensor's end are skipped, but
// only by whole 16-byte chunks: a row that ends inside a chunk has the rest of it overwritten.
template <class... Coordinates> TL_INLINE void tma_store(const TensorMap &map, const void *from, Coordinates... at) {
  const int c[5] = {int(at)...};
#define TL_TMA_STORE(rank, coordinates)                                                                                \
  if constexpr (sizeof...(at) == rank)                                                                                 \
    asm volatile("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group [%0, {" coordinates "}], [%1];"        \
                 ::"l"(&map), "r"(shared_address(from)), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4])         \
                 : "memory");
  TL_TMA_STORE(1, "%2")
  TL_TMA_STORE(2, "%2, %3")
  TL_TMA_STORE(3, "%2, %3, %4")
  TL_TMA_STORE(4, "%2, %3, %4, %5")
  TL_TMA_STORE(5, "%2, %3, %4, %5, %6")
#undef TL_TMA_STORE
}
TL_INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until this thread's older groups have read their shared memory or, with `Written`, have reached global memory.
template <int Pending, bool Written = false> TL_INLINE void tma_store_wait() {
  if constexpr (Written) asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Pending) : "memory");
  else asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace tl
