// cp.async and TMA. A copy is checked for races when it starts. A load moves its data when it is waited for, and a
// store at once, so that a later store can be compared with it.
#include <cstring>

#include "grid.h"
#include "rendezvous.h"
#include "matmul.h"

namespace tl::sim {
namespace {

Box checked_box(Thread &thread, const void *opaque, const void *shared, const int *at, int rank, const char *what,
                bool is_im2col = false) {
  Box box{};
  TensorMap &map = box.map;
  std::memcpy(&map, opaque, sizeof map);
  if (map.mark != TensorMap::encoded || map.rank != rank)
    fail("invalid instruction", text(what, " with ", counted(rank, "coordinate"), " has no tensor map of that rank"),
         "pass the kernel an encoded tensor map, and give one coordinate for each of its axes");
  if (map.is_im2col() != is_im2col)
    fail("invalid instruction", text(what, " has a tensor map of the other mode"),
         "encode the map as the instruction uses it: tiled, or im2col");
  if (map.swizzle_width > map.row_bytes())
    fail("invalid instruction", text(what, " has rows narrower than its swizzle, which is not simulated"),
         "use the swizzle that is as wide as the box");
  std::copy_n(at, rank, box.origin.begin());
  if (at[0] * map.strides[0] % 16)
    fail("misaligned address",
         text(what, " starts at element ", at[0], " of a row, which is not a multiple of 16 bytes into it"),
         "start the box on a 16-byte boundary, or copy it without TMA");
  box.offset = thread.block->locate(shared, map.box_bytes(), 128, what);
  return box;
}

// A bulk copy is treated as a box of one row, whose elements are 16-byte chunks.
Box checked_bulk_copy(Thread &thread, const void *global, const void *shared, int bytes, const char *what) {
  if (bytes < 0 || bytes % 16)
    fail("invalid instruction", text(what, " of thread ", thread.index, " moves ", counted(bytes, "byte")),
         "a bulk copy moves a multiple of 16 bytes");
  if (u64(global) % 16) report_misaligned(global, 16);
  const u32 offset = thread.block->locate(shared, bytes, 16, what);
  const u16 chunks = bytes / 16;
  char *const base = static_cast<char *>(const_cast<void *>(global));
  return {{base, {chunks}, {16}, {chunks, 1, 1, 1, 1}, 1, 16, TensorMap::encoded}, {}, offset};
}

// Calls `visit(offset in the packed rows, offset in shared memory)` for every 16 bytes.
template <class Visit> void for_each_chunk(const Box &box, Visit visit) {
  for (u32 at = 0, end = box.map.box_bytes(); at < end; at += 16)
    visit(at, swizzled(box.offset + at, box.map.swizzle_width));
}

void record_box(Thread &thread, Block &block, const Box &box, Action action, Stamp stamp) {
  for_each_chunk(box, [&](u32, u32 offset) {
    block.locate(block.shared + offset, 16, 16, "a swizzled box");
    block.races.record({stamp, thread.line, thread.id, action}, thread.knows, offset, 16);
  });
}

void start_load(Thread &thread, const Box &box, u64 *barrier, u32 blocks) {
  for_each_bit(blocks, [&](int rank) {
    Block &block = reach_block(thread, rank, " multicasts to ");
    const Stamp stamp = count_load(thread, block, barrier, box);
    record_box(thread, block, box, Action::tma_load, stamp);
    box.for_each_row(false, [&](u32, const char *row, u32 bytes) {
      block.global_races.record(thread, stamp, Action::tma_load, row, bytes);
    });
  });
}

void start_store(Thread &thread, const Box &box, std::optional<Format> adds = {}) {
  if (const int lowest = std::ranges::min(box.origin); lowest < 0)
    fail("out of range", text("a TMA store starts at coordinate ", lowest),
         "only a load may start before the tensor: store this box without TMA");
  Block &block = *thread.block;
  const Stamp stamp = thread.open_group(store_unit);
  record_box(thread, block, box, Action::tma_store, stamp);
  if (!box.map.box_bytes()) return;
  block.stores.push_back({stamp, thread.line, thread.id});
  // Few threads ever store, and each agent makes every clock longer.
  u32 &writer = thread.knows.happened.own[write_unit].agent;
  if (!writer) writer = block.cluster.agents++;
  std::vector<char> rows(box.map.box_bytes());
  for_each_chunk(box, [&](u32 at, u32 offset) { std::memcpy(&rows[at], block.shared + offset, 16); });
  box.for_each_row(true, [&](u32 at, char *row, u32 bytes) {
    block.global_races.record(thread, {writer, stamp.time}, adds ? Action::tma_add : Action::tma_store, row, bytes);
    if (adds) add_elements(*adds, row, &rows[at], bytes);
    else std::memcpy(row, &rows[at], bytes);
  });
}

void complete_copies_until(Thread &thread, u32 group) {
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group <= group; ++copy)
    copy->from ? std::memcpy(copy->to, copy->from, copy->bytes) : std::memset(copy->to, 0, copy->bytes);
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace

void copy_to_block(void *to, const void *from, int bytes, int rank) {
  Thread &thread = *running;
  Block &own = *thread.block, &other = reach_block(thread, rank, " copies to ");
  const u32 offset = own.locate(to, bytes, bytes, "a copy to another block");
  own.check_last_store();
  own.record(thread, Action::read, own.locate(from, bytes, bytes, "a copy to another block"), bytes);
  other.record(thread, Action::write, offset, bytes);
  std::memmove(other.shared + offset, from, bytes);
  other.check_last_store();
  if (&other != &own) other.last_signals[thread.id] = thread.event();
}

void cp_async(void *to, const void *from, int bytes, bool inside) {
  Thread &thread = *running;
  const u32 offset = thread.block->locate(to, bytes, bytes, "a cp.async");
  if (inside && u64(from) % bytes) report_misaligned(from, bytes);
  const Stamp stamp = thread.open_group(copy_unit);
  thread.block->races.record({stamp, thread.line, thread.id, Action::cp_async}, thread.knows, offset, bytes);
  if (inside) thread.block->global_races.record(thread, stamp, Action::cp_async, from, bytes);
  thread.copies.push_back({to, inside ? from : nullptr, u32(bytes), stamp.time});
}

void cp_async_commit() { running->copy_commits.push_back(++running->committed[copy_unit]); }

void cp_async_wait(int pending) {
  Thread &thread = *running;
  std::vector<u32> &commits = thread.copy_commits;
  if (commits.size() <= size_t(pending)) return;
  const auto unfinished = commits.end() - pending;
  complete_copies_until(thread, thread.await_groups(copy_unit, thread.committed[copy_unit] - unfinished[-1]));
  commits.erase(commits.begin(), unfinished);
}

Stamp complete_copies(Thread &thread) {
  const Stamp stamp = thread.open_group(copy_unit);
  complete_copies_until(thread, ++thread.committed[copy_unit]);
  return stamp;
}

void proxy_fence(bool covers_global) {
  Knowledge &knows = running->knows;
  if (covers_global) knows.fenced_global.unite(knows.everything(running->block->cluster.number));
  knows.fenced = knows.happened;
  knows.tick();
}

void tma_multicast(void *to, const void *map, u64 *barrier, u32 blocks, const int *at, int rank) {
  start_load(*running, checked_box(*running, map, to, at, rank, "a TMA load"), barrier, blocks);
}

void tma_load(void *to, const void *map, u64 *barrier, const int *at, int rank) {
  tma_multicast(to, map, barrier, 1 << cluster_rank(), at, rank);
}

void tma_im2col(void *to, const void *map, u64 *barrier, u32 blocks, const int *at, const int *offsets) {
  Box box = checked_box(*running, map, to, at, 4, "an im2col load", true);
  for (int axis : {1, 2}) {
    if (at[axis] < box.map.traversals[axis - 1].lower || at[axis] > box.map.last_pixel(axis))
      fail("out of range", text("an im2col load starts at ", at[axis], " on axis ", axis, ", outside its bounding box"),
           "start at a pixel between the tensor map's corners");
    if (u32(box.shift[axis] = offsets[axis - 1]) > 255)
      fail("out of range", text("an im2col load has an offset of ", box.shift[axis]), "offsets go from 0 to 255");
  }
  start_load(*running, box, barrier, blocks);
}

void bulk_multicast(void *to, const void *from, int bytes, u64 *barrier, u32 blocks) {
  start_load(*running, checked_bulk_copy(*running, from, to, bytes, "a TMA load"), barrier, blocks);
}

void complete_load(Block &block, const Box &box) {
  std::vector<char> rows(box.map.box_bytes());
  box.for_each_row(false, [&](u32 at, const char *row, u32 bytes) { std::memcpy(&rows[at], row, bytes); });
  for_each_chunk(box, [&](u32 at, u32 offset) { std::memcpy(block.shared + offset, &rows[at], 16); });
}

void tma_store(const void *map, const void *from, const int *at, int rank) {
  start_store(*running, checked_box(*running, map, from, at, rank, "a TMA store"));
}

void tma_add(const void *map, const void *from, const int *at, int rank) {
  const Box box = checked_box(*running, map, from, at, rank, "a TMA store");
  if (!box.map.addend)
    fail("invalid instruction", "a TMA store adds to a tensor whose dtype it cannot add",
         "use float32, float16, bfloat16 or a 32-bit integer");
  start_store(*running, box, box.map.addend);
}

void bulk_store(void *to, const void *from, int bytes) {
  start_store(*running, checked_bulk_copy(*running, to, from, bytes, "a TMA store"));
}

void bulk_add(void *to, const void *from, int bytes, Format format) {
  start_store(*running, checked_bulk_copy(*running, to, from, bytes, "a TMA store"), format);
}

void tma_store_commit() { ++running->committed[store_unit]; }

void tma_store_wait(int pending, bool written) {
  Thread &thread = *running;
  Block &block = *thread.block;
  const u32 finished = thread.await_groups(store_unit, pending);
  std::erase_if(block.stores, [&](const Event &it) { return it.thread == thread.id && it.stamp.time <= finished; });
  Stamp &writes = thread.knows.happened.own[write_unit];
  if (written && writes.agent) writes.time = std::max<i64>(writes.time, i64(thread.committed[store_unit]) - pending);
}

void check_stores_at_exit(const Block &block) {
  for (const Event &store : block.stores)
    fail("missing wait",
         text("the block exits while a TMA store of ", thread_name(store.thread), " may still be reading"),
         "its shared memory passes to another block: commit the store and wait for it in that thread", store.line);
}

}  // namespace tl::sim
