// The blocks of a launch. Those of a cluster run together, and a cluster runs until it ends or must wait for another.
// A launch without clusters has one block in each.
#pragma once

#include <list>

#include "block.h"

namespace tl::sim {

struct Grid;

struct Cluster {
  Cluster(Grid &grid, u64 number);
  // Runs its threads until none is ready, or one of them pauses it.
  void run();
  void pause(Thread &thread);

  Grid &grid;
  RunQueue queue;
  std::deque<Block> blocks;  // by rank
  u32 agents = 0, live_threads;
  // The threads at the cluster's barrier, and what that and the grid's barrier tell this cluster.
  std::vector<Thread *> waiting;
  Signal signal, grid_signal;
  std::map<const void *, Signal> atomic_signals;
  bool at_grid_barrier = false;
};

struct Grid {
  explicit Grid(const Launch &launch) : launch(launch) {}
  // Returns false after a fault.
  bool run();
  // Something has happened that a spinning thread may be waiting for.
  void note_progress() { idle_atomics = idle_rounds = 0; }

  const Launch &launch;
  std::list<Cluster> resident;
  bool failed = false;
  u64 idle_atomics = 0, idle_rounds = 0;
  const Thread *last_spinner = nullptr;
  // The grid's barrier.
  u32 openings = 0, arrived_blocks = 0;
  std::vector<Thread *> waiting;

 private:
  bool run_round();
};

void report_deadlock(const Cluster &cluster);
void report_spin(const Grid &grid, u64 unstarted_blocks);
void leave_cluster(Thread &thread);

}  // namespace tl::sim
