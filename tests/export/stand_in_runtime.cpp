// As much of the CUDA runtime as an export and the example call. Launches and tensor maps go to the driver's two entry
// points in `device`, for which the tests give the simulator's.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdlib>
#include <cstring>

struct Device {
  decltype(&cuLaunchKernelEx) launch;
  void *encode_tensor_map, *encode_im2col;
  int major, minor, sms, shared_bytes, driver_version;
  int allocations_left, live_allocations;
};
Device device;

static int allowed_bytes(const void *kernel, int wanted = -1) {
  static const void *kernels[16];
  static int bytes[16];
  int i = 0;
  while (kernels[i] && kernels[i] != kernel) ++i;
  if (!kernels[i]) kernels[i] = kernel, bytes[i] = 48 << 10;
  return wanted < 0 ? bytes[i] : bytes[i] = wanted;
}

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the stand-in failed";
}

cudaError_t cudaDriverGetVersion(int *version) { return *version = device.driver_version, cudaSuccess; }

cudaError_t cudaGetDevice(int *index) { return *index = 0, cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return *value = device.major, cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor: return *value = device.minor, cudaSuccess;
    case cudaDevAttrMultiProcessorCount: return *value = device.sms, cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return *value = device.shared_bytes, cudaSuccess;
    default: return cudaErrorInvalidValue;
  }
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorInvalidValue;
  return allowed_bytes(kernel, value), cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int, size_t bytes) {
  return *blocks = int(bytes) <= allowed_bytes(kernel), cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int *clusters, const void *, const cudaLaunchConfig_t *config) {
  if (config->numAttrs != 1 || config->attrs->id != cudaLaunchAttributeClusterDimension) return cudaErrorInvalidValue;
  const auto &cluster = config->attrs->val.clusterDim;
  return *clusters = device.sms / (cluster.x * cluster.y * cluster.z), cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **entry, unsigned, unsigned long long,
#else
cudaError_t cudaGetDriverEntryPoint(const char *name, void **entry, unsigned long long,
#endif
                                             cudaDriverEntryPointQueryResult *) {
  if (!std::strcmp(name, "cuTensorMapEncodeIm2col")) return *entry = device.encode_im2col, cudaSuccess;
  return *entry = std::strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : device.encode_tensor_map, cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  static_assert(sizeof(CUlaunchAttribute) == sizeof(cudaLaunchAttribute));
  if (int(config->dynamicSmemBytes) > allowed_bytes(kernel)) return cudaErrorInvalidValue;
  const dim3 grid = config->gridDim, block = config->blockDim;
  const CUlaunchConfig same{grid.x, grid.y, grid.z, block.x, block.y, block.z, unsigned(config->dynamicSmemBytes),
                            config->stream, reinterpret_cast<CUlaunchAttribute *>(config->attrs), config->numAttrs};
  return cudaError_t(device.launch(&same, CUfunction(kernel), arguments, nullptr));
}

// The last byte of each allocation is followed by a mark, which a kernel that overruns it spoils.
constexpr size_t header_bytes = 256;
constexpr char mark[] = "the end";

cudaError_t cudaMallocAsync(void **address, size_t bytes, cudaStream_t) {
  if (device.allocations_left-- <= 0) return cudaErrorMemoryAllocation;
  char *start = static_cast<char *>(std::aligned_alloc(header_bytes, (2 * bytes / header_bytes + 3) * header_bytes));
  std::memcpy(start, &bytes, sizeof bytes);
  std::memcpy(start + header_bytes + bytes, mark, sizeof mark);
  ++device.live_allocations;
  return *address = start + header_bytes, cudaSuccess;
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t) {
  char *start = static_cast<char *>(address) - header_bytes;
  size_t bytes;
  std::memcpy(&bytes, start, sizeof bytes);
  if (std::memcmp(start + header_bytes + bytes, mark, sizeof mark)) return cudaErrorIllegalAddress;
  --device.live_allocations;
  return std::free(start), cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t bytes) { return cudaMallocAsync(address, bytes, nullptr); }
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return *stream = nullptr, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
