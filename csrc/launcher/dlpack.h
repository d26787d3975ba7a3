// The part of DLPack 1's C interface that reads a tensor, with no copy, and gives its framework's current stream.
#pragma once

#include <cstdint>

namespace dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kRocm = 10 };

struct Device {
  DeviceType type;
  int32_t index;
  bool operator==(const Device &other) const { return type == other.type && (type == kCpu || index == other.index); }
};

struct Tensor {
  char *data;
  Device device;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// Each function returns nonzero with a Python exception set.
struct ExchangeApi {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*view)(void *object, Tensor *tensor);
  int (*current_stream)(DeviceType type, int32_t index, void **stream);
};

}  // namespace dlpack
