// Memory for one call. It is on the stack, since the heap is slow and calls may nest or run on several threads.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <vector>

namespace launcher {

// A call that needs more than it holds takes the rest from the heap.
class Scratch {
 public:
  template <class T> std::pmr::vector<T> vector(size_t size = 0) { return std::pmr::vector<T>(size, &resource_); }

 private:
  alignas(64) std::byte bytes_[4096];
  std::pmr::monotonic_buffer_resource resource_{bytes_, sizeof bytes_, std::pmr::new_delete_resource()};
};

}  // namespace launcher
