// Finds the tensors of a call that may share memory with one that is written.
#pragma once

#include <algorithm>
#include <utility>

#include "dlpack.h"
#include "scratch.h"

namespace launcher {

// From a tensor's first byte to just past its last. Torch has no negative strides.
struct Span {
  uint64_t start, end;
  size_t input;
  bool is_written;

  static Span of(const dlpack::Tensor &tensor, size_t input, bool is_written) {
    uint64_t elements = 1;
    for (int axis = 0; axis < tensor.rank; ++axis) elements += (tensor.shape[axis] - 1) * tensor.strides[axis];
    const uint64_t start = reinterpret_cast<uint64_t>(tensor.data) + tensor.byte_offset;
    return {start, start + elements * ((tensor.type_bits * tensor.type_lanes + 7) / 8), input, is_written};
  }
};

using InputPairs = std::vector<std::pair<size_t, size_t>>;

// Sorted, since a kernel may have hundreds of tensors.
inline InputPairs meeting(std::pmr::vector<Span> &spans) {
  std::sort(spans.begin(), spans.end(), [](const Span &a, const Span &b) { return a.start < b.start; });
  InputPairs pairs;
  for (auto first = spans.begin(); first != spans.end(); ++first)
    for (auto second = first + 1; second != spans.end() && second->start < first->end; ++second)
      if (first->is_written || second->is_written) pairs.push_back(std::minmax(first->input, second->input));
  return pairs;
}

}  // namespace launcher
