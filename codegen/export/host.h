// An export's way to a launch: the checks that it shares with the launcher, and the calls of the CUDA runtime.
#include <cuda.h>  // for its types alone: nothing links to the driver
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <initializer_list>
#include <new>
#include <vector>

#include "checks/floats.h"
#include "checks/grids.h"
#include "checks/overlap.h"
#include "checks/tensor_maps.h"

namespace tl_host {

// Failures. None leaves the exported function as an exception.

struct DeviceError {
  pytile_status status;
  std::string cause;
};

thread_local char last_error[1024];

template <class Body> pytile_status status_of(Body body) {
  const auto report = [](pytile_status status, const char *cause) {
    std::snprintf(last_error, sizeof last_error, "%s", cause);
    return status;
  };
  try {
    body();
    return report(PYTILE_OK, "");
  } catch (const InvalidArgument &error) {
    return report(PYTILE_INVALID_ARGUMENT, error.cause.c_str());
  } catch (const DeviceError &error) {
    return report(error.status, error.cause.c_str());
  } catch (const std::bad_alloc &) {
    return report(PYTILE_CUDA_ERROR, "the host is out of memory");
  }
}

inline void require(bool holds, const char *message) {
  if (!holds) throw InvalidArgument{message};
}

inline void check(cudaError_t error, const char *action) {
  if (error != cudaSuccess)
    throw DeviceError{PYTILE_CUDA_ERROR, format("cannot %s: %s", action, cudaGetErrorString(error))};
}

// Sizes. The launcher reads them from tensors, but an export's caller may pass any.

inline void check_size(const char *name, Number size, Number largest) {
  if (size < 0 || size > largest)
    throw InvalidArgument{format("%s is %.0Lf, but must be from 0 to %.0Lf", name, size, largest)};
}

inline void check_multiple(const char *name, Number value, int step) {
  if (modulo(value, step) != 0)
    throw InvalidArgument{format("%s is %.0Lf, but must be a multiple of %d", name, value, step)};
}

// Tensors.

template <int Rank> class Layout {
 public:
  const char *name;

  Layout(const char *name, int element_bytes, std::array<Number, Rank> shape, std::array<Number, Rank> strides)
      : name(name), element_bytes_(element_bytes) {
    Number elements = 1;  // from the first to the last, in a type that cannot overflow
    for (int axis = 0; axis != Rank; ++axis) {
      const Number extent = shape[axis], stride = extent > 1 ? strides[axis] : 0;
      if (extent < 0 || stride < 0) throw InvalidArgument{format("%s would have a negative extent or stride", name)};
      elements += (extent - 1) * stride;
      if (extent >= 0x1p63L || elements * element_bytes >= 0x1p63L)
        throw InvalidArgument{format("%s would be larger than any memory", name)};
      shape_[axis] = int64_t(extent);
      strides_[axis] = int64_t(stride);
    }
  }

  Tensor at(const void *address) const {
    return {uintptr_t(address), Rank, element_bytes_, shape_.data(), strides_.data()};
  }

  size_t bytes() const { return at(nullptr).spanned_bytes(); }

  void check_address(const void *address, unsigned alignment) const {
    if (!address && bytes()) throw InvalidArgument{format("%s is null, but the kernel uses it", name)};
    if (!is_multiple(uintptr_t(address), alignment)) throw InvalidArgument{misaligned(name, alignment)};
  }

 private:
  int element_bytes_;
  std::array<int64_t, Rank> shape_, strides_;
};

struct TensorArgument {
  const char *name;
  Tensor tensor;
  bool is_written, may_overlap;
};

inline void check_apart(std::initializer_list<TensorArgument> arguments) {
  std::vector<Operand> operands;
  for (const TensorArgument &argument : arguments)
    operands.push_back({&argument.tensor, unsigned(operands.size()), argument.is_written, argument.may_overlap});
  find_overlaps(operands, [&](const Operand &a, const Operand &b) {
    const char *first = arguments.begin()[a.position].name, *second = arguments.begin()[b.position].name;
    throw InvalidArgument{
        format("%s and %s overlap in memory, and the kernel writes %s", first, second, a.is_written ? first : second)};
  });
}

template <int Rank> void check_elements_apart(const Layout<Rank> &layout) {
  if (overlaps_itself(layout.at(nullptr)))
    throw InvalidArgument{format("the kernel writes %s, whose elements share memory", layout.name)};
}

// It is made and freed in the stream's order, so the kernels may outlast the call.
class Workspace {
 public:
  void *address = nullptr;

  Workspace(size_t bytes, cudaStream_t stream) : stream_(stream) {
    if (bytes) check(cudaMallocAsync(&address, bytes, stream), "allocate a workspace");
  }
  Workspace(const Workspace &) = delete;
  ~Workspace() {
    if (address) cudaFreeAsync(address, stream_);
  }

 private:
  cudaStream_t stream_;
};

// The device.

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device), "find the current device");
  check(cudaDeviceGetAttribute(&value, attribute, device), "query the device");
  return value;
}

inline void check_device(const char *target, int major, int minor, bool or_later) {
  const int wanted = 10 * major + minor;
  const int found = 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
                    device_attribute(cudaDevAttrComputeCapabilityMinor);
  if (or_later ? found < wanted : found != wanted)
    throw DeviceError{PYTILE_WRONG_DEVICE,
                      format("the kernel was compiled for %s, which this device, an sm_%d, cannot run", target, found)};
}

template <bool IsIm2col> uintptr_t tensor_map_encoder() {
  static void *const entry = [] {
    const char *const name = IsIm2col ? "cuTensorMapEncodeIm2col" : "cuTensorMapEncodeTiled";
    void *found = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr), "reach the driver");
#else
    check(cudaGetDriverEntryPoint(name, &found, cudaEnableDefault), "reach the driver");
#endif
    if (!found) throw DeviceError{PYTILE_CUDA_ERROR, format("the CUDA driver lacks %s", name)};
    return found;
  }();
  return uintptr_t(entry);
}

// Launches.

enum : unsigned {
  persistent = 1,   // its blocks share out the grid, so no more need start than can run at once
  cooperative = 2,  // all its blocks run at once
  dependent = 4,    // it may start before the stream's previous kernel ends
};

// Its methods do nothing if the grid is empty.
class Launch {
 public:
  Launch(const void *kernel, std::array<Number, 3> blocks, unsigned max_blocks, Grid cluster, unsigned threads,
         unsigned shared_bytes, unsigned flags, cudaStream_t stream)
      : kernel_(kernel), flags_(flags), cluster_blocks_(cluster[0] * cluster[1] * cluster[2]) {
    const std::optional<Grid> grid = check_grid(blocks, cluster, max_blocks);
    is_empty_ = !grid;
    if (is_empty_) return;
    config_.gridDim = dim3((*grid)[0], (*grid)[1], (*grid)[2]);
    config_.blockDim = dim3(threads);
    config_.dynamicSmemBytes = shared_bytes;
    config_.stream = stream;
    config_.attrs = attributes_;
    if (cluster_blocks_ > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {cluster[0], cluster[1], cluster[2]};
  }
  Launch(const Launch &) = delete;

  bool is_empty() const { return is_empty_; }

  // Nothing is kept between calls, which may be on other threads and devices, or follow a reset.
  void fit_to_device() {
    if (is_empty_) return;
    const int bytes = int(config_.dynamicSmemBytes);
    if (const int most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); bytes > most)
      throw DeviceError{PYTILE_WRONG_DEVICE,
                        format("a block needs %d bytes of shared memory, and this device has %d", bytes, most)};
    check(cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "load the kernel");
    if (flags_ & (persistent | cooperative)) {
      const unsigned resident = resident_blocks();
      if (!resident) throw DeviceError{PYTILE_WRONG_DEVICE, "this device has no room for the kernel's blocks"};
      dim3 &grid = config_.gridDim;
      if (flags_ & persistent && resident < grid.x) grid.x = resident;
      if (const Number blocks = Number(grid.x) * grid.y * grid.z; flags_ & cooperative && blocks > resident)
        throw InvalidArgument{format("T.sync_grid needs all %.0Lf blocks to run at once, and this device holds %u",
                                     blocks, resident)};
    }
    if (flags_ & cooperative) add(cudaLaunchAttributeCooperative).cooperative = 1;
    if (flags_ & dependent)
      add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }

  // `box` has its outermost axis first, as a layout does.
  template <int Rank>
  Descriptor tensor_map(const void *address, const Layout<Rank> &layout, const unsigned (&box)[Rank],
                        CUtensorMapDataType type, CUtensorMapSwizzle swizzle, bool is_written,
                        std::optional<Im2col> im2col = {}) const {
    Descriptor descriptor{};
    if (is_empty_) return descriptor;
    const auto tensor = describe_for_tma(layout.at(address), is_written, im2col);
    if (const auto *lacking = std::get_if<const char *>(&tensor))
      throw InvalidArgument{format("TMA cannot address %s, which must have %s", layout.name, *lacking)};
    TmaBox tma_box{Rank, {}, type, swizzle, im2col};
    std::reverse_copy(box, box + Rank, tma_box.extents.begin());
    const uintptr_t encoder = im2col ? tensor_map_encoder<true>() : tensor_map_encoder<false>();
    if (const int status = encode_tensor_map(encoder, descriptor, std::get<TmaTensor>(tensor), tma_box))
      throw DeviceError{PYTILE_CUDA_ERROR, format("cannot describe %s to TMA: CUresult %d", layout.name, status)};
    int driver_version;
    check(cudaDriverGetVersion(&driver_version), "query the driver");
    mend_small_tensor_map(descriptor, std::get<TmaTensor>(tensor), Rank, driver_version);
    return descriptor;
  }

  template <class... Arguments> void start(const Arguments &...arguments) const {
    void *addresses[] = {const_cast<Arguments *>(&arguments)..., nullptr};
    if (!is_empty_) check(cudaLaunchKernelExC(&config_, kernel_, addresses), "launch the kernel");
  }

 private:
  cudaLaunchAttributeValue &add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  // A cluster must lie within one GPC, which may leave some SMs idle.
  unsigned resident_blocks() const {
    int count;
    if (cluster_blocks_ > 1) {
      cudaLaunchConfig_t one_cluster = config_;
      const auto &cluster = attributes_[0].val.clusterDim;
      one_cluster.gridDim = dim3(cluster.x, cluster.y, cluster.z);
      one_cluster.stream = nullptr;
      check(cudaOccupancyMaxActiveClusters(&count, kernel_, &one_cluster), "find the kernel's occupancy");
      return count * cluster_blocks_;
    }
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel_, config_.blockDim.x, config_.dynamicSmemBytes),
          "find the kernel's occupancy");
    return count * device_attribute(cudaDevAttrMultiProcessorCount);
  }

  const void *kernel_;
  unsigned flags_, cluster_blocks_;
  bool is_empty_;
  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attributes_[3]{};
};

}  // namespace tl_host
