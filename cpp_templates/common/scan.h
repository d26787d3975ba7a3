// Inclusive scans of lines in shared memory. `src` and `dst` give the address of (line, step).
#pragma once

namespace tl {

// `Run` is the vector width along a line, in elements. It is 0 if the lines are columns.
// In reverse, it divides `Length`.
template <class Op, int Lines, int Length, bool Reverse, int Run, int Threads> struct Scan {
  template <class Src, class Dst> static TL_INLINE void run_auto(Src src, Dst dst, int thread) {
    constexpr bool warps_are_faster = Run ? Length >= warp_size() / 2 : Lines < warp_size() && Length >= warp_size();
    if constexpr (Threads >= warp_size() && warps_are_faster) by_warps(src, dst, thread, dst(0, 0));
    else by_threads(src, dst, thread, dst(0, 0));
  }

  template <class Src, class Dst> static TL_INLINE void run_by_threads(Src src, Dst dst, int thread) {
    by_threads(src, dst, thread, dst(0, 0));
  }

private:
  template <class Src, class Dst, class T> static TL_INLINE void by_threads(Src src, Dst dst, int thread, T *) {
    for (int line = thread; line < Lines; line += Threads) {
      T total = Op::template identity<T>();
      for (int done = 0; done < Length; ++done) {
        const int step = Reverse ? Length - 1 - done : done;
        *dst(line, step) = total = Op::apply(total, cast<T>(*src(line, step)));
      }
    }
  }

  // The lanes that share a line. Fewer need fewer shuffles, and leave room for more lines at once. Eight vectors still
  // fill the banks.
  static TL_INLINE constexpr int lanes_of_line(int warp) {
    int lanes = warp;
    while (Run && lanes * Run > 32 && lanes > 8 && lanes * Lines > Threads) lanes /= 2;
    return lanes;
  }

  // Each lane scans a vector, the lanes scan their totals, and a carry joins one chunk of the line to the next.
  template <class Src, class Dst, class T> static TL_INLINE void by_warps(Src src, Dst dst, int thread, T *) {
    constexpr int run = Run ? Run : 1, lanes = lanes_of_line(warp_size()), in_warp = warp_size() / lanes;
    constexpr int threads = Threads / warp_size() * warp_size();
    const int lane = thread % lanes, last_lane = thread % warp_size() | (lanes - 1);
    if (thread >= threads) return;
    for (int first = thread / warp_size() * in_warp; first < Lines; first += threads / lanes) {
      const int line = first + thread % warp_size() / lanes;
      T carry = Op::template identity<T>();
#pragma unroll 4
      for (int chunk = 0; chunk < Length; chunk += run * lanes) {
        const int done = Lines % in_warp && line >= Lines ? Length + run : chunk + lane * run;
        const int step = Reverse ? Length - run - done : done;
        alignas(16) T values[run] = {};
        const bool is_short = Length % run && done == Length / run * run;
        T total = is_short ? scan_run<Length % run, 1>(values, src(line, step))
                           : scan_run<run, run>(values, done < Length ? src(line, step) : nullptr);
#pragma unroll
        for (int delta = 1; delta < lanes; delta *= 2) {
          const T earlier = shuffle_up(total, delta);
          if (lane >= delta) total = Op::apply(earlier, total);
        }
        const T earlier = shuffle_up(total, 1), before = lane ? Op::apply(carry, earlier) : carry;
#pragma unroll
        for (int i = 0; i < run; ++i) values[i] = Op::apply(before, values[i]);
        if (is_short) copy_by<Length % run, 1>(dst(line, step), values);
        else if (done < Length) copy<run>(dst(line, step), values);
        carry = Op::apply(carry, shuffle(total, last_lane));
      }
    }
  }

  template <int Count, int Width, class T> static TL_INLINE void copy_by(T *to, const T *from) {
#pragma unroll
    for (int i = 0; i < Count; i += Width) copy<Width>(to + i, from + i);
  }

  template <int Count, int Width, class T, class From> static TL_INLINE T scan_run(T *to, const From *from) {
    alignas(16) From loaded[Count ? Count : 1] = {};
    if (from) copy_by<Count, Width>(loaded, from);
    T total = Op::template identity<T>();
#pragma unroll
    for (int done = 0; done < Count; ++done) {
      const int i = Reverse ? Count - 1 - done : done;
      to[i] = total = from ? Op::apply(total, cast<T>(loaded[i])) : total;
    }
    return total;
  }
};

template <int Lines, int Length, bool Reverse, int Run, int Threads>
using CumSum2D = Scan<Sum, Lines, Length, Reverse, Run, Threads>;
template <int Lines, int Length, bool Reverse, int Run, int Threads>
using CumMax2D = Scan<Max, Lines, Length, Reverse, Run, Threads>;

}  // namespace tl
