// The simulator's name for each type that a matrix instruction takes.
#pragma once

namespace tl::sim {

template <class T> constexpr auto format = nullptr;
template <> constexpr Format format<half> = Format::f16;
template <> constexpr Format format<bfloat16> = Format::bf16;
template <> constexpr Format format<float> = Format::f32;
template <> constexpr Format format<float8_e4m3> = Format::e4m3;
template <> constexpr Format format<float8_e5m2> = Format::e5m2;
template <> constexpr Format format<float8_e4m3_fnuz> = Format::e4m3_fnuz;
template <> constexpr Format format<float8_e5m2_fnuz> = Format::e5m2_fnuz;
template <> constexpr Format format<Vector<float4_e2m1, 2>> = Format::e2m1;
template <> constexpr Format format<i8> = Format::s8;
template <> constexpr Format format<u8> = Format::u8;
template <> constexpr Format format<int> = Format::s32;

}  // namespace tl::sim
