#include "block.h"

#include <cstring>

namespace tl::sim {
namespace {

// ptxas gives a kernel that moves registers all that its launch bounds allow.
int registers_at_entry(LaunchBounds bounds) {
  return std::min(65536 / ((bounds.threads + 127) / 128 * 128 * std::max(bounds.blocks, 1)) / 8 * 8, 256);
}

// Such as "threads 0-31, 64 wait".
std::string who_waits(const std::vector<int> &threads) {
  std::string list;
  for (size_t first = 0, last; first < threads.size(); first = last + 1) {
    for (last = first; last + 1 < threads.size() && threads[last + 1] == threads[last] + 1;) ++last;
    list += text(first ? ", " : "", threads[first], last > first ? text("-", threads[last]) : "");
  }
  return threads.size() == 1 ? text("thread ", list, " waits") : text("threads ", list, " wait");
}

}  // namespace

u32 Thread::await_groups(Unit unit, int pending) {
  Stamp &finished = knows.happened.own[unit];
  finished.time = std::max<i64>(finished.time, i64(committed[unit]) - pending);
  block->races.mark_awaited(finished);
  return finished.time;
}

Block::Block(const Launch &launch, std::array<int, 3> index, Workspace &workspace)
    : launch(launch), index(index), shared(workspace.shared.begin()), races(workspace.races), threads(launch.threads) {
  const u32 count = launch.threads;
  std::memset(shared, poison, launch.shared_bytes);
  races.reset(shared, launch.shared_bytes);
  while (workspace.stacks.size() < count) workspace.stacks.emplace_back();
  const SharedClock nothing = std::make_shared<Clock>();
  for (u32 i = 0; i < count; ++i) {
    Thread &thread = threads[i];
    thread.block = this;
    thread.index = i;
    thread.context = workspace.stacks[i].start(run_thread, i);
    thread.knows.happened = {nothing, {{{i, 1}, {count + i}, {2 * count + i}, {3 * count + i / 128}}}};
    thread.knows.fenced = {nothing};
    enqueue(thread);
    const auto group = [&](u32 size) { return std::span(&thread, std::min(size, count - i)); };
    if (i % 32 == 0) warps.push_back({group(32), ~0u >> (32 - group(32).size())}), live_warps |= 1u << i / 32;
    if (i % 128 == 0) warpgroups.push_back({group(128), registers_at_entry(launch.kernel.bounds)});
  }
  agents = 3 * count + warpgroups.size();
}

bool Block::run() {
  running = ready[resumed++];
  tl_switch_fiber(&host, running->context);
  running = nullptr;
  return !failed;
}

void Block::run_thread() {
  Thread &thread = *running;
  Block &block = *thread.block;
  block.launch.kernel.run(block.launch.arguments);
  block.races.settle();
  leave_barriers(thread);
  if (block.live_warps) return block.switch_from(thread);
  finish_tma(block);
  tl_switch_fiber(&thread.context, block.host);
}

void Block::switch_from(Thread &thread) {
  races.settle();
  if (resumed == queued) report_deadlock();
  Thread *next = running = ready[resumed++ % ready.size()];
  if (next != &thread) tl_switch_fiber(&thread.context, next->context);
}

void Block::report_deadlock() const {
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  const Thread *first = nullptr;
  for (const Thread &thread : threads) {
    if (!thread.wait) continue;
    if (!first) first = &thread;
    const std::string wait = text(" at ", line_mark(thread.line), " for ", thread.wait->describe(thread.wait->closure));
    auto group = std::ranges::find_if(groups, [&](auto &it) { return it.first == wait; });
    if (group == groups.end()) groups.push_back({wait, {thread.index}});
    else group->second.push_back(thread.index);
  }
  std::string cause = "no thread can go on";
  for (const auto &[wait, waiting] : groups) cause += text("\n  ", who_waits(waiting), wait);
  fail("deadlock", cause, first->wait->hint, first->line);
}

u32 Block::locate(const void *pointer, u32 bytes, u32 alignment, const char *what) const {
  if (!is_shared(pointer))
    fail("out of range", text(what, " of thread ", running->index, " is given an address outside shared memory"),
         "give it a shared buffer, and check the index");
  const i64 offset = static_cast<const char *>(pointer) - shared;
  if (offset < 0 || offset + bytes > launch.shared_bytes)
    fail("out of range",
         text(what, " of thread ", running->index, " touches ", counted(bytes, "byte"), " at offset ", offset,
              " of shared memory, of which the block has ", counted(launch.shared_bytes, "byte")),
         "check the index against the buffer's shape");
  if (offset & (alignment - 1))
    fail("misaligned address",
         text(what, " of thread ", running->index, " is at offset ", offset,
              " of shared memory, which is not a multiple of ", alignment),
         "align the buffer, and keep its rows and the offsets into it multiples of that size");
  return offset;
}

void fail(const char *kind, const std::string &cause, const char *hint, int line) {
  Block &block = *running->block;
  const auto [x, y, z] = block.index;
  last_fault = {text(kind, " in block (", x, ", ", y, ", ", z, "): ", cause), hint, line < 0 ? running->line : line};
  block.failed = true;
  tl_switch_fiber(&running->context, block.host);
  __builtin_unreachable();
}

int launch_kernel(const Kernel *kernel, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y, u32 block_z,
                  u32 shared_bytes, void *, void **arguments, void **) try {
  constexpr int launch_failed = 719;
  const u32 most_threads = std::min(kernel->bounds.threads, 1024);
  if (!grid_x || !grid_y || !grid_z || grid_x >> 31 || grid_y >> 16 || grid_z >> 16)
    return refuse(text("invalid launch: the grid is (", grid_x, ", ", grid_y, ", ", grid_z, ")"),
                  "a grid has 1 to 2**31 - 1 blocks along its first axis, and 1 to 65535 along the others");
  if (!block_x || block_x > most_threads || block_y != 1 || block_z != 1)
    return refuse(text("invalid launch: a block has (", block_x, ", ", block_y, ", ", block_z,
                       ") threads, and the kernel takes up to (", most_threads, ", 1, 1)"),
                  "launch the kernel with the threads that it was compiled for");
  if (shared_bytes > 227 << 10)
    return refuse(text("invalid launch: a block asks for ", shared_bytes, " bytes of shared memory"),
                  "no chip has more than 227 KiB for a block: use smaller tiles or fewer stages");

  thread_local Workspace workspace;
  const Launch launch{*kernel, arguments, int(block_x), shared_bytes, {grid_x, grid_y, grid_z}};
  for (int z = 0; z < int(grid_z); ++z)
    for (int y = 0; y < int(grid_y); ++y)
      for (int x = 0; x < int(grid_x); ++x)
        if (!Block(launch, {x, y, z}, workspace).run()) return launch_failed;
  return 0;
} catch (const std::bad_alloc &) {
  return refuse("the simulator cannot map memory for its threads", "raise the limit on address space (ulimit -v)");
}

void mark_line(int line) { running->line = line; }
int thread_index() { return running->index; }
int block_index(int axis) { return running->block->index[axis]; }
int block_threads() { return running->block->launch.threads; }
int grid_blocks(int axis) { return running->block->launch.grid[axis]; }
char *shared_memory() { return running->block->shared; }
u32 shared_address(const void *pointer) { return u64(pointer) - u64(running->block->shared); }

}  // namespace tl::sim
