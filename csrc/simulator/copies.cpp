// cp.async and TMA. A copy is checked for races when it starts, and moves its data when it is waited for.
#include <cstring>

#include "block.h"

namespace tl::sim {
namespace {

Box checked_box(Thread &thread, const void *opaque, const void *shared, const int *at, int rank, const char *what) {
  Box box{};
  TensorMap &map = box.map;
  std::memcpy(&map, opaque, sizeof map);
  if (map.mark != TensorMap::encoded || map.rank != rank)
    fail("invalid instruction", text(what, " with ", counted(rank, "coordinate"), " has no tensor map of that rank"),
         "pass the kernel an encoded tensor map, and give one coordinate for each of its axes");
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

// Calls `visit(offset in the packed rows, offset in shared memory)` for every 16 bytes.
template <class Visit> void for_each_chunk(const Box &box, Visit visit) {
  for (u32 at = 0, end = box.map.box_bytes(); at < end; at += 16)
    visit(at, swizzled(box.offset + at, box.map.swizzle_width));
}

void record_box(Thread &thread, const Box &box, Action action, Stamp stamp) {
  Block &block = *thread.block;
  for_each_chunk(box, [&](u32, u32 offset) {
    block.locate(block.shared + offset, 16, 16, "a swizzled box");
    block.races.record({stamp, thread.line, u16(thread.index), action}, thread.knows, offset, 16);
  });
}

}  // namespace

void cp_async(void *to, const void *from, int bytes, bool inside) {
  Thread &thread = *running;
  const u32 offset = thread.block->locate(to, bytes, bytes, "a cp.async");
  if (inside && u64(from) % bytes) report_misaligned(from, bytes);
  const Stamp stamp = thread.open_group(copy_unit);
  thread.block->races.record({stamp, thread.line, u16(thread.index), Action::cp_async}, thread.knows, offset, bytes);
  thread.copies.push_back({to, inside ? from : nullptr, u32(bytes), stamp.time});
}

void cp_async_commit() { ++running->committed[copy_unit]; }

void cp_async_wait(int pending) {
  Thread &thread = *running;
  const u32 finished = thread.await_groups(copy_unit, pending);
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group <= finished; ++copy)
    copy->from ? std::memcpy(copy->to, copy->from, copy->bytes) : std::memset(copy->to, 0, copy->bytes);
  thread.copies.erase(thread.copies.begin(), copy);
}

void proxy_fence() {
  Knowledge &knows = running->knows;
  knows.fenced = knows.happened;
  knows.tick();
}

void tma_load(void *to, const void *map, u64 *barrier, const int *at, int rank) {
  Thread &thread = *running;
  const Box box = checked_box(thread, map, to, at, rank, "a TMA load");
  record_box(thread, box, Action::tma_load, count_load(thread, barrier, box));
}

void land_load(Block &block, const Box &box) {
  std::vector<char> rows(box.map.box_bytes());
  box.gather(rows.data());
  for_each_chunk(box, [&](u32 at, u32 offset) { std::memcpy(block.shared + offset, &rows[at], 16); });
}

void tma_store(const void *map, const void *from, const int *at, int rank) {
  Thread &thread = *running;
  const Box box = checked_box(thread, map, from, at, rank, "a TMA store");
  if (const int lowest = std::ranges::min(box.origin); lowest < 0)
    fail("out of range", text("a TMA store starts at coordinate ", lowest),
         "only a load may start before the tensor: store this box without TMA");
  const Stamp stamp = thread.open_group(store_unit);
  record_box(thread, box, Action::tma_store, stamp);
  thread.block->stores.push_back({box, stamp.time, thread.index, thread.line});
}

void tma_store_commit() { ++running->committed[store_unit]; }

void tma_store_wait(int pending, bool written) {
  Thread &thread = *running;
  Block &block = *thread.block;
  thread.await_groups(store_unit, pending);
  std::erase_if(block.stores, [&](PendingBox &store) {
    if (store.thread != thread.index || store.time + pending > thread.committed[store_unit]) return false;
    if (store.rows.empty()) {
      store.rows.resize(store.box.map.box_bytes());
      for_each_chunk(store.box, [&](u32 at, u32 offset) { std::memcpy(&store.rows[at], block.shared + offset, 16); });
    }
    if (written) store.box.scatter(store.rows.data());
    return written;
  });
}

void finish_tma(Block &block) {
  for (const auto &[offset, barrier] : block.mbarriers)
    for (const PendingBox &load : barrier.loads)
      fail("missing wait", text("the block exits while a TMA load of thread ", load.thread, " may still be writing"),
           "its shared memory passes to another block: wait on the load's mbarrier, or skip the load", load.line);
  for (const PendingBox &store : block.stores) {
    if (store.rows.empty())
      fail("missing wait", text("the block exits while a TMA store of thread ", store.thread, " may still be reading"),
           "its shared memory passes to another block: commit the store and wait for it in that thread", store.line);
    store.box.scatter(store.rows.data());
  }
}

}  // namespace tl::sim
