// Launches through HIP's runtime, which has a current device where CUDA's driver has a context.
#pragma once

#include <array>
#include <cstdint>

namespace launcher {

struct HipRuntime {
  int device;
  // hipModuleLaunchKernel, hipModuleLaunchCooperativeKernel, hipGetDevice and hipSetDevice.
  uintptr_t launch, launch_cooperative, get_device, set_device;

  // Out of line, so that it adds nothing to the path to an NVIDIA GPU. The thread's device is left as it was.
  [[gnu::noinline]] int run(uintptr_t function, std::array<unsigned, 3> grid, unsigned threads, unsigned shared_bytes,
                            void *stream, const void **arguments, bool is_cooperative) const {
    int previous;
    if (const int status = call(get_device, &previous)) return status;
    if (const int status = previous == device ? 0 : call(set_device, device)) return status;
    const auto [x, y, z] = grid;
    void **const extra = nullptr;
    const int status =
        is_cooperative ? call(launch_cooperative, function, x, y, z, threads, 1u, 1u, shared_bytes, stream, arguments)
                       : call(launch, function, x, y, z, threads, 1u, 1u, shared_bytes, stream, arguments, extra);
    if (previous != device) call(set_device, previous);
    return status;
  }

 private:
  template <class... Arguments> static int call(uintptr_t address, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(address)(arguments...);
  }
};

}  // namespace launcher
