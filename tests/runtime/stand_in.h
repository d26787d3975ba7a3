// What the stand-ins for the drivers share: a log with a line of JSON for each call, and a wrapper of torch's DLPack
// interface that makes chosen CPU tensors appear to be on a device of GPU_TYPE.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "dlpack.h"

using std::to_string;

namespace {

using Fields = std::map<std::string, std::string>;

std::string pending, taken;
const dlpack::ExchangeApi *torch_api;
std::map<void *, int> gpus;

template <class T> std::string list(const T *values, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += (i ? ", " : "") + to_string(values[i]);
  return "[" + text + "]";
}

void write_log(const std::string &call, const Fields &fields) {
  static std::mutex mutex;  // a launch releases the GIL
  const std::lock_guard lock(mutex);
  pending += "{\"call\": \"" + call + "\"";
  for (const auto &[name, value] : fields) pending += ", \"" + name + "\": " + value;
  pending += "}\n";
}

int view(void *object, dlpack::Tensor *tensor) {
  const int status = torch_api->view(object, tensor);
  if (gpus.count(object)) tensor->device = {GPU_TYPE, gpus[object]};
  return status;
}

int current_stream(dlpack::DeviceType, int32_t gpu, void **stream) {
  *stream = reinterpret_cast<void *>(700L + gpu);
  return 0;
}

}  // namespace

extern "C" {

int launch_status = 0;

const char *take_log() { return (taken = std::exchange(pending, "")).c_str(); }
void place_on_gpu(void *object, int gpu) { gpus[object] = gpu; }
const dlpack::ExchangeApi *wrap_exchange_api(const dlpack::ExchangeApi *original) {
  static dlpack::ExchangeApi api;
  api = *(torch_api = original);
  api.view = view;
  api.current_stream = current_stream;
  gpus.clear();
  return &api;
}
}
