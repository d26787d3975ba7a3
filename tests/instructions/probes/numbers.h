#pragma once

template <class T> struct Operands {
  T a, b, c;
};

template <class T> TL_INLINE T &own(T *array) { return array[block_index<0>() * 128 + thread_index()]; }
template <class T> TL_INLINE void put(u64 *out, int row_start, T value) { own(out + row_start) = code(value); }

template <class To, int Which> TL_INLINE To cast_in_pair(float low, float high) {
  alignas(2 * sizeof(To)) To pair[2];
  cast_pair(pair, low, high);
  return pair[Which];
}

// Even and odd threads update neighbouring cells, which in 16 bits share a word.
template <class T> TL_INLINE void contend(u64 *out, const T *values, T *global) {
  const int t = thread_index();
  T *shared = shared_array<T>();
  if (t < 6) global[t] = shared[t] = cast<T>(t / 2 == 1 ? 100 : 0);
  sync_block();
  for (int space = 0; space < 2; ++space) {
    T *cell = (space ? shared : global) + t % 2;
    atomic_add(cell, values[t]);
    atomic_min(cell + 2, values[t]);
    atomic_max(cell + 4, values[t]);
  }
  sync_block();
  if (t < 6) out[t] = code(global[t]), out[6 + t] = code(shared[t]);
}

template <int Blocks> TL_INLINE void last_block_sums(u64 *out, u64 *parts, int *finished) {
  parts[block_index<0>()] = block_index<0>() * block_index<0>();
  if (atomic_add<Order::acq_rel>(finished, 1) != Blocks - 1) return;
  *out = 0;
  for (int i = 0; i < Blocks; ++i) *out += parts[i];
}
