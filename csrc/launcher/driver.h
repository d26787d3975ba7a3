// Kernels loaded on one device, with the entry points that run them: the CUDA driver's, HIP's, or the simulator's.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "hip.h"
#include "refusal.h"

namespace launcher {

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  enum Id { kCooperative = 2, kCluster = 4, kDependent = 6 } id;
  alignas(8) unsigned value[16];
};
struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  void *stream;
  const LaunchAttribute *attributes;
  unsigned attribute_count;
};

using LaunchKernel = int(const LaunchConfig *config, uintptr_t function, const void **arguments, void **extra);
using GetContext = int(uintptr_t *context);
using SetContext = int(uintptr_t context);

struct Module {
  std::vector<uintptr_t> functions;  // by launch
  uintptr_t launch, encode_tensor_map, encode_im2col;
  py::object make_error;  // from a nonzero status
  uintptr_t context, get_context, set_context;  // all 0 in the simulator
  std::vector<unsigned> resident_blocks;        // by launch: the most blocks of a persistent one, else 0
  std::optional<HipRuntime> hip;                // on an AMD GPU, where the entry points above are 0
  int driver_version;                           // as cuDriverGetVersion gives it; 0 for HIP and the simulator

  template <class Function, class... Arguments> void call(uintptr_t address, Arguments... arguments) const {
    check(reinterpret_cast<Function *>(address)(arguments...));
  }

  void check(int status) const {
    if (!status) return;
    const py::object error = make_error(status);
    py::set_error(py::type::handle_of(error), error);
    throw py::error_already_set();
  }
};

// Makes a module's context current. The thread may be on another device, or may never have touched one.
class InContext {
 public:
  explicit InContext(const Module &module) : module_(module) {
    if (module.context) module.call<GetContext>(module.get_context, &previous_);
    if (previous_ != module.context) module.call<SetContext>(module.set_context, module.context);
  }
  ~InContext() {
    if (previous_ != module_.context) reinterpret_cast<SetContext *>(module_.set_context)(previous_);
  }

 private:
  const Module &module_;
  uintptr_t previous_ = 0;
};

}  // namespace launcher
