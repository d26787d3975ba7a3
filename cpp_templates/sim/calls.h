// What a simulated kernel calls in the prebuilt simulator (csrc/simulator), which includes this file too.
#pragma once

#include "../common/integers.h"
#include "../common/mma_kinds.h"

namespace tl::sim {

struct LaunchBounds {
  int threads, blocks = 1;
};
struct Kernel {
  void (*run)(void **arguments);
  LaunchBounds bounds;
  int gfx;  // TL_GFX, or 0 for NVIDIA GPUs
  const char *image_begin, *image_end;  // of its library, where constants and static variables lie
};

// The source line that a thread is at. The kernel updates this itself, which is cheaper than a call for each line.
struct Progress {
  int line = 0;
  u8 lines_run = 0;
};

enum class Format : u8 { f16, bf16, f32, e4m3, e5m2, s8, u8, s32, e4m3_fnuz, e5m2_fnuz, e2m1 };
struct Formats {
  Format c, a, b;
};
struct WgmmaShape {
  short n;
  Formats formats;
  bool transposed_a, transposed_b;
};
// An MFMA or a WMMA. Lane l serves row l % side of A, and that column of B and of C. A row's elements are
// distributed round-robin over the lanes that serve it, `run` consecutive elements at a time.
struct WaveShape {
  u8 side, depth;
  Formats formats;
  u8 c_run, a_run, b_run;
  bool is_mirrored = false;  // the second half of the wave repeats the first's A and B
  bool is_scaled = false;    // the nth lane that serves a row or a column scales its nth 32 elements
};

#pragma GCC visibility push(default)

[[gnu::const]] Progress *thread_progress();
// Gives Ctrl-C a chance to end the launch.
void poll();
[[gnu::const]] int thread_index();
[[gnu::const]] int block_index(int axis);
[[gnu::const]] int block_threads();
[[gnu::const]] int grid_blocks(int axis);
[[gnu::const]] int cluster_rank();
[[gnu::const]] char *shared_memory();
u32 shared_address(const void *pointer);
[[noreturn]] void report_index(i64 index, int extent);
[[noreturn]] void report_misaligned(const void *pointer, int bytes);

void sync_block();
void sync_threads(int id, int threads);
void arrive_threads(int id, int threads);
void sync_cluster();
void cluster_arrive();
void cluster_wait();
void sync_grid();
void sync_warp(u64 mask);
u32 shuffle(u32 word, int lane, u64 mask);
u64 ballot(bool vote, u64 mask);
u64 match(u64 bits, u64 mask);
void set_registers(int count, bool grow);

void memory_fence(bool is_global);
// Notes that the thread has seen an atomic's result, and returns that. It is declared pure so that g++ drops the call
// if nothing uses the result, just as the GPU's compiler makes such an atomic a reduction, which sees nothing.
[[gnu::pure]] u64 observe(const void *at, int bytes, u64 result);

void print(const char *format, ...);
[[noreturn]] void report_assertion(const char *message);
[[noreturn]] void report_inline_ptx(const char *function);

void copy_to_block(void *to, const void *from, int bytes, int block);
void cp_async(void *to, const void *from, int bytes, bool inside);
void cp_async_commit();
void cp_async_wait(int pending);

void barrier_init(u64 *barrier, int arrivals);
void barrier_arrive(u64 *barrier, int expected_bytes);
void barrier_arrive_in(u64 *barrier, int block);
void barrier_arrive_after_copies(u64 *barrier);
void barrier_expect(u64 *barrier, int bytes);
void barrier_wait(u64 *barrier, int parity);
void proxy_fence(bool covers_global);

void tma_load(void *to, const void *map, u64 *barrier, const int *at, int rank);
void tma_multicast(void *to, const void *map, u64 *barrier, u32 blocks, const int *at, int rank);
void tma_im2col(void *to, const void *map, u64 *barrier, u32 blocks, const int *at, const int *offsets);
void tma_store(const void *map, const void *from, const int *at, int rank);
void tma_add(const void *map, const void *from, const int *at, int rank);
void bulk_multicast(void *to, const void *from, int bytes, u64 *barrier, u32 blocks);
void bulk_store(void *to, const void *from, int bytes);
void bulk_add(void *to, const void *from, int bytes, Format format);
void tma_store_commit();
void tma_store_wait(int pending, bool written);

void ldmatrix(u32 *to, const void *row, int count, bool transposed);
void stmatrix(void *row, const u32 *from);
// A `selector` of -1 is for a dense A.
void mma(Formats formats, void *c, const u32 *a, const u32 *b, u32 metadata = 0, int selector = -1);
void mma_scaled(Formats formats, int block, void *c, const u32 *a, const u32 *b, u32 a_scales, u32 b_scales);
// Without `a_words`, A is in shared memory.
void wgmma(WgmmaShape shape, void *c, const u32 *a_words, u64 a, u64 b, bool accumulate,
           const u32 *metadata = nullptr, int selector = -1);
void wgmma_commit();
void wgmma_wait(int pending);
void multiply_in_wave(WaveShape shape, void *c, const void *a, const void *b, u8 a_scale = 0, u8 b_scale = 0);

void tmem_allocate(int *address, int columns);
void tmem_free(u32 address, int columns);
void tmem_fence_before_sync();
void tmem_fence_after_sync();
void tmem_move(u32 *words, u32 address, int run, int count, bool stores);
void tmem_wait(bool stores);
void tmem_spread(u32 to, u64 descriptor);
void tmem_mma(MmaKind kind, u32 c, bool a_in_tmem, u64 a, u64 b, u32 shape, bool accumulate, u32 a_scales, u32 b_scales);
void barrier_arrive_after_gemms(u64 *barrier);

#pragma GCC visibility pop

}  // namespace tl::sim
