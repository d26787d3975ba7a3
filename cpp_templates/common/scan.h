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

  // Each lane scans a vector, the warp scans the lanes' totals, and a carry joins one chunk of the line to the next.
  template <class Src, class Dst, class T> static TL_INLINE void by_warps(Src src, Dst dst, int thread, T *) {
    constexpr int run = Run ? Run : 1, warps = Threads / warp_size();
    const int lane = thread % warp_size();
    if (thread >= warps * warp_size()) return;
    for (int line = thread / warp_size(); line < Lines; line += warps) {
      T carry = Op::template identity<T>();
#pragma unroll 4
      for (int chunk = 0; chunk < Length; chunk += run * warp_size()) {
        const int done = chunk + lane * run, step = Reverse ? Length - run - done : done;
        alignas(16) T values[run] = {};
        const bool is_short = Length % run && done == Length / run * run;
        T total = is_short ? scan_run<Length % run, 1>(values, src(line, step))
                           : scan_run<run, run>(values, done < Length ? src(line, step) : nullptr);
#pragma unroll
        for (int delta = 1; delta < warp_size(); delta *= 2) {
          const T earlier = shuffle_up(total, delta);
          if (lane >= delta) total = Op::apply(earlier, total);
        }
        const T earlier = shuffle_up(total, 1), before = lane ? Op::apply(carry, earlier) : carry;
#pragma unroll
        for (int i = 0; i < run; ++i) values[i] = Op::apply(before, values[i]);
        if (is_short) copy_by<Length % run, 1>(dst(line, step), values);
        else if (done < Length) copy<run>(dst(line, step), values);
        carry = Op::apply(carry, shuffle(total, warp_size() - 1));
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
