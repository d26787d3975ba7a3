// Happens-before, as vector clocks.
// An agent accesses memory in an order of its own: a thread, one of its asynchronous units, or an mbarrier's loads.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "common/integers.h"

namespace tl::sim {

// A thread's time counts its releases, a unit's its commit groups, and an mbarrier's its phases. All start at 1.
struct Stamp {
  u32 agent = 0, time = 0;
  bool operator==(const Stamp &) const = default;
};

class Clock {
 public:
  bool includes(Stamp stamp) const { return stamp.time <= (stamp.agent < times.size() ? times[stamp.agent] : 0); }
  void add(Stamp stamp) {
    if (includes(stamp)) return;
    if (stamp.agent >= times.size()) times.resize(stamp.agent + 1);
    times[stamp.agent] = stamp.time;
  }
  void unite(const Clock &other) {
    if (other.times.size() > times.size()) times.resize(other.times.size());
    std::transform(other.times.begin(), other.times.end(), times.begin(), times.begin(), std::ranges::max);
  }
  void intersect(const Clock &other) {
    if (other.times.size() < times.size()) times.resize(other.times.size());
    std::transform(times.begin(), times.end(), other.times.begin(), times.begin(), std::ranges::min);
  }
  bool operator==(const Clock &) const = default;

 private:
  std::vector<u32> times;
};
using SharedClock = std::shared_ptr<const Clock>;

// The agents whose progress a thread follows by itself. A warpgroup's threads share their WGMMA unit.
enum Unit { thread_unit, copy_unit, store_unit, wgmma_unit, unit_count };

// A set of events. Threads that synchronise together share one clock, which keeps a barrier's cost linear.
struct Past {
  SharedClock common;
  std::array<Stamp, unit_count> own{};

  bool includes(Stamp stamp) const {
    if (common->includes(stamp)) return true;
    return std::ranges::any_of(own, [&](Stamp mine) { return mine.agent == stamp.agent && mine.time >= stamp.time; });
  }
};

// What a thread knows to have happened, and the part of that which a proxy fence has shown to TMA and WGMMA.
struct Knowledge {
  Past happened, fenced;

  Stamp now() const { return happened.own[thread_unit]; }
  void tick() { ++happened.own[thread_unit].time; }
};

// Carries knowledge through a barrier: threads release into it, it is published, and threads acquire from it.
class Signal {
 public:
  void release(Knowledge &from) {
    happened.release(from.happened);
    fenced.release(from.fenced);
    from.tick();
  }
  void add(Stamp stamp) { happened.gathered.add(stamp); }
  // For writes that TMA and WGMMA see without a proxy fence.
  void add_fenced(Stamp stamp) { add(stamp), fenced.gathered.add(stamp); }
  bool includes(Stamp stamp) const { return happened.gathered.includes(stamp); }
  void publish() {
    happened.publish();
    fenced.publish();
  }
  void acquire(Knowledge &into) {
    happened.acquire(into.happened);
    fenced.acquire(into.fenced);
  }

 private:
  struct Channel {
    Clock gathered;
    SharedClock last_released, published;
    std::vector<std::pair<SharedClock, SharedClock>> unions;  // an acquirer's clock, and its union with `published`

    void release(const Past &from) {
      if (from.common != last_released) gathered.unite(*(last_released = from.common));
      for (Stamp stamp : from.own) gathered.add(stamp);
    }
    void publish() {
      published = std::make_shared<Clock>(gathered);
      unions.clear();
    }
    void acquire(Past &into) {
      if (!published || into.common == published) return;
      auto known = std::find_if(unions.rbegin(), unions.rend(), [&](auto &it) { return it.first == into.common; });
      if (known != unions.rend()) return void(into.common = known->second);
      Clock both = *published;
      both.unite(*into.common);
      unions.emplace_back(into.common, both == *published ? published : std::make_shared<Clock>(std::move(both)));
      into.common = unions.back().second;
    }
  } happened, fenced;
};

}  // namespace tl::sim
