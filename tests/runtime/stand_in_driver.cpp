// A libcuda that runs nothing and logs what it is asked, a line of JSON for each call.
#include <dlfcn.h>

#include <cstring>
#include <vector>

#define GPU_TYPE dlpack::kCuda
#include "stand_in.h"

namespace {

constexpr int kInvalidContext = 201;
thread_local std::vector<uint64_t> contexts;

uint64_t context() { return contexts.empty() ? 0 : contexts.back(); }

int log(const std::string &call, Fields fields) {
  fields["context"] = to_string(context());
  write_log(call, fields);
  return context() ? 0 : kInvalidContext;
}

}  // namespace

extern "C" {

int cuGetProcAddress_v2(const char *name, void **address, int, uint64_t, int *status) {
  if (status) *status = 0;
  *address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return 0;
}
int cuGetProcAddress(const char *name, void **address, int version, uint64_t flags, int *status) {
  return cuGetProcAddress_v2(name, address, version, flags, status);
}
int driver_version = 13020;
int cuDriverGetVersion(int *version) { return *version = driver_version, 0; }
int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char **text) { return *text = "as the test asked", 0; }
int cuDeviceGet(int *device, int gpu) { return *device = gpu, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int) {
  // SMs, the memory's kilohertz and bits, the bytes of L2, and the shared memory of a block.
  std::map<int, int> values{{16, 50}, {36, 2000000}, {37, 4096}, {38, 40 << 20}, {97, 100000}};
  return *value = values[attribute], 0;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, uint64_t, int, size_t) { return *blocks = 3, 0; }
int cuDevicePrimaryCtxRetain(uint64_t *result, int device) { return *result = 100 + device, 0; }
int cuCtxGetCurrent(uint64_t *result) { return *result = context(), 0; }
int cuCtxPushCurrent(uint64_t next) { return contexts.push_back(next), 0; }
int cuCtxPopCurrent(uint64_t *) { return contexts.pop_back(), 0; }
int cuCtxSetCurrent(uint64_t next) {
  if (!contexts.empty()) contexts.pop_back();
  if (next) contexts.push_back(next);
  return 0;
}

int cuModuleLoadData(uint64_t *module, const unsigned char *image) {
  *module = 1;
  return log("load", {{"magic", list(image, 4)}});
}
// A function's handle is the length of its name.
int cuModuleGetFunction(uint64_t *function, uint64_t, const char *name) { return *function = strlen(name), 0; }
int cuFuncSetAttribute(uint64_t, int attribute, int value) {
  return log("set", {{"attribute", to_string(attribute)}, {"value", to_string(value)}});
}

// The descriptor starts with the address, and a word of ones.
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t address, const uint64_t *extents,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  map[0] = address, map[1] = ~0ull;
  const int modes[] = {interleave, swizzle, promotion, fill, int(reinterpret_cast<uint64_t>(map) % 64)};
  return log("encode", {{"type", to_string(type)}, {"extents", list(extents, rank)},
                        {"strides", list(strides, rank - 1)}, {"box", list(box, rank)},
                        {"steps", list(steps, rank)}, {"modes", list(modes, 5)}});
}

int cuTensorMapEncodeIm2col() { return 801; }  // not supported

struct Attribute {
  int id;
  alignas(8) unsigned value[16];
};
struct Config {
  unsigned shape[7];  // the grid, the block and its shared bytes
  uint64_t stream;
  const Attribute *attributes;
  unsigned count;
};

int cuLaunchKernelEx(const Config *config, uint64_t function, uint64_t **arguments, void *) {
  std::map<std::string, std::string> fields{{"function", to_string(function)}, {"shape", list(config->shape, 7)},
                                            {"stream", to_string(config->stream)}, {"first", to_string(*arguments[0])}};
  for (const Attribute *it = config->attributes; it != config->attributes + config->count; ++it)
    fields["attribute " + to_string(it->id)] = list(it->value, 3);
  if (function == strlen("with_a_map")) fields["second"] = to_string(arguments[0][1]);
  const int status = log("launch", fields);
  return status ? status : launch_status;
}
}
