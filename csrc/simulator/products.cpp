#include "products.h"

#include <cstring>

#include "values.h"

namespace tl::sim {
namespace {

template <class T, class Convert> void convert_each(const void *from, int bytes, float *to, int step, Convert convert) {
  for (int i = 0; i < bytes / int(sizeof(T)); ++i) to[i * step] = convert(static_cast<const T *>(from)[i]);
}

template <class T> void add_each(void *to, const void *from, int bytes) {
  for (int i = 0; i < bytes / int(sizeof(T)); ++i) {
    T &sum = static_cast<T *>(to)[i];
    const T term = static_cast<const T *>(from)[i];
    if constexpr (is_narrow<T>) sum = cast<T>(widen(sum) + widen(term));
    else sum += term;
  }
}

// Of every 8 columns, a lane holds two neighbours in row lane / 4, and then the same two in the row 8 below.
template <class C> void add_row(const float *sums, int row, int n, void *const *c, bool accumulate) {
  for (int pair = 0; pair < 4; ++pair) {
    C *held = static_cast<C *>(c[row % 8 * 4 + pair]) + row / 8 * 2;
    for (int column = 2 * pair; column < n; column += 8, held += 4)
      for (int i = 0; i < 2; ++i) {
        const float sum = sums[column + i];
        if constexpr (is_same<C, int>) held[i] = u32(int(sum)) + (accumulate ? u32(held[i]) : 0);
        else held[i] = cast<C>(accumulate ? sum + cast<float>(held[i]) : sum);
        if constexpr (is_same<C, half>)
          if (held[i].bits == sign_bit<half>) held[i].bits = 0;  // the chip underflows to +0
      }
  }
}

}  // namespace

void decode(Format format, const void *from, int bytes, float *to, int step) {
  switch (format) {
    case Format::f16: return convert_each<u16>(from, bytes, to, step, [](u16 x) { return values<half>.of[x]; });
    case Format::bf16: return convert_each<bfloat16>(from, bytes, to, step, widen<bfloat16>);
    case Format::e4m3: return convert_each<u8>(from, bytes, to, step, [](u8 x) { return values<float8_e4m3>.of[x]; });
    case Format::e5m2: return convert_each<u8>(from, bytes, to, step, [](u8 x) { return values<float8_e5m2>.of[x]; });
    case Format::s8: return convert_each<i8>(from, bytes, to, step, [](i8 x) { return x; });
    case Format::u8: return convert_each<u8>(from, bytes, to, step, [](u8 x) { return x; });
    default:  // TF32 ignores a float's last 13 bits
      return convert_each<u32>(from, bytes, to, step, [](u32 x) { return reinterpret<float>(x & ~0x1fffu); });
  }
}

void add_elements(Format format, void *to, const void *from, int bytes) {
  switch (format) {
    case Format::f16: return add_each<half>(to, from, bytes);
    case Format::bf16: return add_each<bfloat16>(to, from, bytes);
    case Format::f32: return add_each<float>(to, from, bytes);
    default: return add_each<u32>(to, from, bytes);
  }
}

// A lane's words lie in row lane / 4, then 8 rows below, and then the same again 16 bytes deeper.
void Rows::decode_lane(Format format, int lane, const u32 *words) {
  const int per_word = 4 / size_of(format);
  for (int i = 0; i < 4; ++i)
    decode(format, words + i, 4, &at[lane / 4 + i % 2 * 8][(lane % 4 + i / 2 * 4) * per_word], 1);
}

void multiply(Formats formats, const Rows &a, const float *b, int n, void *const *c, bool accumulate) {
  using Four = float __attribute__((vector_size(16), aligned(4)));
  const int depth = depth_bytes / size_of(formats.a);
  for (int top = 0; top < 16; top += 4) {
    // 32 products of 8-bit integers also add up exactly as floats.
    float sums[4][256];
    for (int left = 0; left < n; left += 8) {
      Four tile[4][2] = {};
      for (int k = 0; k < depth; ++k)
        for (int i = 0; i < 4; ++i)
          for (int j = 0; j < 2; ++j)
            tile[i][j] += a.at[top + i][k] * reinterpret_cast<const Four *>(b + k * n + left)[j];
      for (int i = 0; i < 4; ++i) std::memcpy(sums[i] + left, tile[i], sizeof tile[i]);
    }
    for (int i = 0; i < 4; ++i) {
      if (formats.c == Format::f32) add_row<float>(sums[i], top + i, n, c, accumulate);
      else if (formats.c == Format::f16) add_row<half>(sums[i], top + i, n, c, accumulate);
      else add_row<int>(sums[i], top + i, n, c, accumulate);
    }
  }
}

}  // namespace tl::sim
