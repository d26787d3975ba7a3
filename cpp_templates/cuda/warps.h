// Helpers that a whole warp calls together.
#pragma once

namespace tl {

// The shuffle tells ptxas that the value is the same across the warp.
TL_INLINE int warpgroup_index() { return shuffle_word(thread_index() / 128, 0); }

TL_INLINE void barrier_arrive_by_warp(u64 *barrier) {
  sync_warp();
  if (lane_index() == 0) barrier_arrive(barrier);
}

// Arrives in both blocks of a cluster of two, or else twice in its own.
TL_INLINE void barrier_arrive_by_warp_in_cluster(u64 *barrier, bool in_both = true) {
  sync_warp();
  if (lane_index() < 2) barrier_arrive_in(barrier, in_both ? lane_index() : cluster_rank());
}

// Stores a 16 x 16 block from an accumulator's layout. Lane l gives the address of row l % 16, column l / 16 * 8.
template <class To, class From> TL_INLINE void store_matrices(To *row, const From *values) {
  alignas(16) To narrowed[8];
  convert<8>(narrowed, values);
  stmatrix(row, reinterpret_cast<const u32 *>(narrowed));
}

// Of each 16 x 32 block in an accumulator's layout, gives lane l columns l % 4 * 8 to l % 4 * 8 + 7 of its two rows.
template <int Count, class T> TL_INLINE void trade_pairs(T *eights, const T *pairs) {
#pragma unroll
  for (int row = 0; row < Count / 8; ++row) {
    alignas(16) u32 words[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) move<4>(words + k, pairs + row / 2 * 16 + row % 2 * 2 + k * 4);
    // A transpose of 4 x 4 words, one bit of the lane at a time.
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int bit = 1 + step / 2, low = step % 2 * (3 - bit);
      const bool is_high = lane_index() & bit;
      const u32 taken = shuffle_word_xor(is_high ? words[low] : words[low + bit], bit);
      words[low] = is_high ? taken : words[low];
      words[low + bit] = is_high ? words[low + bit] : taken;
    }
    move<16>(eights + row * 8, words);
  }
}

// Writes one 16 x 64 epilogue subtile of the warp's accumulator to shared memory, for lane 0 to store by TMA.
// Lane 0 must already have waited for the previous TMA store from this buffer.
template <class To, class From> TL_INLINE void store_subtile(To *subtile, const From *registers, int number) {
  sync_warp();
  if constexpr (sizeof(To) == 2) {
    const int row = lane_index() % 16;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int chunk = (2 * block + lane_index() / 16) ^ row % 8;
      store_matrices(subtile + row * 64 + chunk * 8, registers + number * 32 + block * 8);
    }
  } else {
    // Two swizzle atoms of 32 columns. Odd rows store an atom's other half first, which avoids bank conflicts.
    struct alignas(8) Pair { To first, second; };
    const int row = lane_index() / 4;
    const bool is_odd = row % 2;
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      const From *even = registers + number * 32 + pair * 2, *odd = registers + number * 32 + (pair ^ 4) * 2;
      const int chunk = (pair / 2 % 4 * 2 + lane_index() % 4 / 2) ^ row ^ is_odd * 4;
      To *place = subtile + pair / 8 * 512 + (row + pair % 2 * 8) * 32 + chunk * 4 + lane_index() % 2 * 2;
      *reinterpret_cast<Pair *>(place) = {To(is_odd ? odd[0] : even[0]), To(is_odd ? odd[1] : even[1])};
    }
  }
  proxy_fence();
  sync_warp();
}

}  // namespace tl
