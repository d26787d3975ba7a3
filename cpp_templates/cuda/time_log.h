// The profiler's logs, which pytile/profiling/log.py reads. Each has `Tracks` rows of `length` pairs of words for each
// of `samples` blocks, and one thread writes each row. `length` is a power of two, and a row is full at its last pair.
#pragma once

namespace tl {

// `at` is the index of the thread's next pair, and all that it keeps, since registers are scarce.
TL_INLINE void log_pair(u32 *at, u32 *log, int length, u32 first, u32 second) {
  const bool has_room = ~*at & (length - 1);
  store_pair_if(has_room, log + u64(*at) * 2, first, second);
  *at += has_room;
}

// The grid is cut into runs of blocks, and one of each is logged. Its place varies, or it could keep to one column.
template <int Tracks> TL_INLINE void open_log(u32 *at, u32 *log, int length, int samples, int track) {
  const u32 blocks = grid_blocks<0>() * grid_blocks<1>() * grid_blocks<2>();
  const u32 block = (block_index<2>() * grid_blocks<1>() + block_index<1>()) * grid_blocks<0>() + block_index<0>();
  const u32 stride = (blocks - 1) / samples + 1, run = block / stride;
  const bool is_logged = track >= 0 && block - run * stride == (run * 2654435761u >> 16) * u64(stride) >> 16;
  *at = is_logged ? (run * Tracks + track) * length : ~0u;
  log_pair(at, log, length, blocks, block);
}

// A timeline. The time since the last read belongs to the next one's site. Sites count from 1.

TL_INLINE void start_timeline(u32 *at, u32 *log, int length) {
  log_pair(at, log, length, sm_index(), gpu_nanoseconds());
  log_pair(at, log, length, 0, sm_cycles());
}
template <int Site> TL_INLINE void log_time(u32 *at, u32 *log, int length) {
  log_pair(at, log, length, Site, sm_cycles());
}
TL_INLINE void end_timeline(u32 *at, u32 *log, int length) { log_pair(at, log, length, ~0u, gpu_nanoseconds()); }

// Sums. A store at each read slows a mainloop by up to a quarter, so these add up only one site, and each site gets a
// launch.

enum { kSiteCycles, kFirstRead, kLastRead, kFirstNanoseconds };

TL_INLINE void start_sums(u32 *sums) {
  sums[kFirstNanoseconds] = gpu_nanoseconds();
  sums[kFirstRead] = sums[kLastRead] = sm_cycles();
  sums[kSiteCycles] = 0;
}
template <int Site> TL_INLINE void add_time(u32 *sums, int timed_site) {
  const u32 now = sm_cycles();
  sums[kSiteCycles] += (now - sums[kLastRead]) * (timed_site == Site);
  sums[kLastRead] = now;
}
TL_INLINE void log_sums(u32 *at, u32 *log, int length, const u32 *sums) {
  log_pair(at, log, length, sums[kSiteCycles], sums[kLastRead] - sums[kFirstRead]);
  log_pair(at, log, length, gpu_nanoseconds() - sums[kFirstNanoseconds], 0);
}

// Loads return in order, so the last stands for all.
template <class T, int Count> TL_INLINE void await_loads(T (&values)[Count]) { await_value(values[Count - 1]); }
template <class T> TL_INLINE void await_loads(const T &value) { await_value(value); }

}  // namespace tl
