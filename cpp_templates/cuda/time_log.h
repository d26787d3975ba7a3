// The profiler's log, which pytile/profiling/log.py reads. It has `Tracks` rows of `length` pairs of words for each of
// `samples` blocks, and one thread writes each row. That thread keeps only `at`, the index of its next pair, since
// registers are scarce. `length` is a power of two, and a row is full at its last pair.
#pragma once

namespace tl {

TL_INLINE void log_pair(u32 *at, u32 *log, int length, u32 first, u32 second) {
  const bool has_room = ~*at & (length - 1);
  store_pair_if(has_room, log + u64(*at) * 2, first, second);
  *at += has_room;
}

// The grid is cut into runs of blocks, and one of each is logged. Its place varies, or it could keep to one column.
template <int Tracks> TL_INLINE u32 start_log(u32 *at, u32 *log, int length, int samples, int track) {
  const u32 blocks = grid_blocks<0>() * grid_blocks<1>() * grid_blocks<2>();
  const u32 block = (block_index<2>() * grid_blocks<1>() + block_index<1>()) * grid_blocks<0>() + block_index<0>();
  const u32 stride = (blocks - 1) / samples + 1, run = block / stride;
  const bool is_logged = track >= 0 && block - run * stride == (run * 2654435761u >> 16) * u64(stride) >> 16;
  *at = is_logged ? (run * Tracks + track) * length : ~0u;
  log_pair(at, log, length, blocks, block);
  log_pair(at, log, length, sm_index(), gpu_nanoseconds());
  const u32 now = sm_cycles();
  log_pair(at, log, length, 0, now);
  return now;
}

// The time since the last pair belongs to this site. They count from 1.
template <int Site> TL_INLINE void log_time(u32 *at, u32 *log, int length) {
  log_pair(at, log, length, Site, sm_cycles());
}

// A store at each read would slow a mainloop by a fifth. So this only adds up one site, and each site gets a launch.
template <int Site> TL_INLINE void add_time(u32 *sum, u32 *last, int timed_site) {
  const u32 now = sm_cycles();
  *sum += (now - *last) * (timed_site == Site);
  *last = now;
}

TL_INLINE void end_log(u32 *at, u32 *log, int length) { log_pair(at, log, length, ~0u, gpu_nanoseconds()); }

// Loads return in order, so the last stands for all.
template <class T, int Count> TL_INLINE void await_loads(T (&values)[Count]) { await_value(values[Count - 1]); }
template <class T> TL_INLINE void await_loads(const T &value) { await_value(value); }

}  // namespace tl
