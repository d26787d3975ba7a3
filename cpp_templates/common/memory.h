// Arrays in shared memory, and vectorized copies to and from registers.
#pragma once

namespace tl {

// An array at a fixed byte offset. Unless `Swizzle` is 0, its last two axes are split into swizzle atoms of that many
// bytes a row, stored one after another, with the 16-byte chunks of each row permuted as TMA and WGMMA expect.
template <class T, int Swizzle, int... Shape> struct Shared {
  int offset;

  template <class... Index> TL_INLINE T &operator()(Index... at) const {
    return *reinterpret_cast<T *>(shared_memory() + offset + bytes<Shape...>(0, at...));
  }

private:
  template <int = 0> static TL_INLINE int bytes(u32 before) { return before * sizeof(T); }

  template <int Rows, int... Inner, class Row, class... Index>
  static TL_INLINE int bytes(u32 before, Row index, Index... rest) {
    const u32 row = in_range(index, Rows);
    if constexpr (Swizzle && sizeof...(Inner) == 1) {
      constexpr u32 columns = (Inner, ...);
      const u32 column = in_range((rest, ...), columns) * sizeof(T), xor_mask = row % 8 * Swizzle / 128 * 16;
      const u32 chunk = (column % Swizzle / 16 * 16 ^ xor_mask) + row * Swizzle;
      return before * u32(Rows * columns * sizeof(T)) + column / Swizzle * (Rows * Swizzle) + chunk + column % 16;
    } else {
      return bytes<Inner...>(before * Rows + row, rest...);
    }
  }
};

// All of global memory, as an array.
template <class T> struct Memory {
  TL_INLINE T &operator[](i64 index) const { return *reinterpret_cast<T *>(index * sizeof(T)); }
};

// Returns `register_index`, for an element whose `index` the compiler could not bound. The simulator checks `index`.
template <class Index> TL_INLINE int if_in_range(int register_index, Index index, int extent) {
  in_range(index, extent);
  return register_index;
}

// `element(number)`, by selects among all `Count` elements, so that their array can stay in registers.
template <int Count, class Element> TL_INLINE auto pick(int number, Element element) {
  auto chosen = element(0);
#pragma unroll
  for (int k = 1; k < Count; ++k) {
    const auto other = element(k);
    if (number == k) chosen = other;
  }
  return chosen;
}

template <class T> TL_INLINE T part_of_word(u32 word, int part) {
#ifndef TL_GFX
  word = opaque(word);  // or the device compiler would select each part by itself
#endif
  return reinterpret<T>(BitsOf<T>(word >> part * 8 * sizeof(T)));
}

// Narrows floats two at a time, or copies.
template <int Count, class To, class From> TL_INLINE void convert(To *to, const From *from) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    if constexpr (is_same<To, From>) to[i] = from[i], to[i + 1] = from[i + 1];
    else cast_pair(to + i, from[i], from[i + 1]);
  }
}

// One vectorized load and store, at aligned addresses. If the types differ, `from` is floats in registers.
template <int Count, class To, class From> TL_INLINE void copy(To *to, const From *from) {
  if constexpr (is_same<To, From>) {
    move<Count * sizeof(To)>(to, from);
  } else {
    alignas(16) To narrowed[Count];
    convert<Count>(narrowed, from);
    move<Count * sizeof(To)>(to, narrowed);
  }
}

#ifndef TL_GFX
// One vectorized `red` on a tensor, from registers as `copy` takes them.
template <int Count, class To, class From> TL_INLINE void atomic_add_vector(To *to, const From *from) {
  alignas(16) To values[Count];
  convert<Count>(values, from);
  add_to_tensor<Count>(to, values);
}
#endif

template <int Count, class T> TL_INLINE void copy_or_zero(T *to, const T *from, bool inside) {
  alignas(16) u32 words[4] = {};
  if (inside) move<Count * sizeof(T)>(words, from);
  move<Count * sizeof(T)>(to, words);
}

#if defined(TL_GFX) || defined(TL_TURING)
// With no cp.async, the author's asynchronous copies are over when they return.
template <int Bytes> TL_INLINE void cp_async(void *to, const void *from, bool inside = true) {
  copy_or_zero<Bytes>(static_cast<u8 *>(to), static_cast<const u8 *>(from), inside);
}
TL_INLINE void cp_async_commit() {}
template <int Pending> TL_INLINE void cp_async_wait() {}
#endif

}  // namespace tl
