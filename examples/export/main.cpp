// Runs the exported GEMM, and checks every element against the CPU. Usage: run_gemm [M N K]
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "gemm.h"

namespace {

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "CUDA failed: %s\n", cudaGetErrorString(error));
  std::exit(EXIT_FAILURE);
}

// Small integers make every sum exact, in any order.
std::vector<float> random_integers(size_t count, std::mt19937 &generator) {
  std::uniform_int_distribution<int> distribution(-3, 3);
  std::vector<float> values(count);
  for (float &value : values) value = distribution(generator);
  return values;
}

void *to_device(const std::vector<float> &values) {
  const std::vector<half> halves(values.begin(), values.end());
  void *address;
  check(cudaMalloc(&address, halves.size() * sizeof(half)));
  check(cudaMemcpy(address, halves.data(), halves.size() * sizeof(half), cudaMemcpyHostToDevice));
  return address;
}

}  // namespace

int main(int count, char **arguments) {
  // By default there are more tiles than an H100 runs at once, and the last on each axis is ragged.
  const auto size = [&](int position, long usual) { return count == 4 ? std::atol(arguments[position]) : usual; };
  const long m = size(1, 2500), n = size(2, 2008), k = size(3, 200);
  std::mt19937 generator;
  const std::vector<float> a = random_integers(m * k, generator), b = random_integers(k * n, generator);
  void *device_a = to_device(a), *device_b = to_device(b), *device_c = to_device(std::vector<float>(m * n, 0.5f));

  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  if (gemm_launch(device_a, device_b, device_c, m, k, n, stream) != PYTILE_OK) {
    std::fprintf(stderr, "gemm failed: %s\n", gemm_last_error());
    return EXIT_FAILURE;
  }
  check(cudaStreamSynchronize(stream));
  std::vector<half> c(m * n);
  check(cudaMemcpy(c.data(), device_c, c.size() * sizeof(half), cudaMemcpyDeviceToHost));

  long wrong = 0;
  for (long row = 0; row < m; ++row) {
    std::vector<float> sums(n);
    for (long step = 0; step < k; ++step)
      for (long col = 0; col < n; ++col) sums[col] += a[row * k + step] * b[step * n + col];
    for (long col = 0; col < n; ++col) wrong += float(c[row * n + col]) != float(half(sums[col]));
  }
  std::printf("%ld x %ld x %ld: %ld of %ld elements are wrong\n", m, n, k, wrong, m * n);
  return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
