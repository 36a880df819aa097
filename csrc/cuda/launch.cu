// Launches the kernels. The CUDA runtime is linked statically, so torch's may be any version.
#include <stdexcept>

#include "advance.cuh"
#include "divergences.cuh"
#include "ops.h"
#include "stats.cuh"

namespace stepdiv {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class CurrentDevice {
 public:
  explicit CurrentDevice(int device) : device_(device) {
    check(cudaGetDevice(&before_));
    if (before_ != device_) check(cudaSetDevice(device_));
  }
  ~CurrentDevice() {
    if (before_ != device_) cudaSetDevice(before_);
  }

 private:
  int device_, before_ = 0;
};

template <typename T>
struct Exactly {
  using type = T;
};

template <typename... Parameters>
void launch(const Launch& on, void (*kernel)(Parameters...), int64_t rows, int slices,
            typename Exactly<Parameters>::type... arguments) {
  void* addresses[] = {&arguments...};
  const CurrentDevice current(on.device);
  check(cudaLaunchKernel(kernel, dim3(rows, slices), dim3(kThreads), addresses, 0,
                         reinterpret_cast<cudaStream_t>(on.stream)));
}

}  // namespace

const char* device_type() {
#ifdef __CUDACC__
  return "cuda";
#else
  return "cpu";
#endif
}

std::string problem_with(int device) {
  try {
    const CurrentDevice current(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, advance));
    return "";
  } catch (const std::runtime_error& error) {
    return std::string(error.what()) + " (it was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
           "." + std::to_string(CUDART_VERSION % 1000 / 10) + ", for compute capability 8.0 and up)";
  }
}

void launch_token_stats(const Launch& on, const Rows& logits, const int64_t* tokens, float scale, int k,
                        float* partials, float* out) {
  launch(on, slice_stats, logits.count, on.slices, logits, on.tiles, tokens, scale, k, partials, out);
  if (on.slices > 1) launch(on, finish_stats, logits.count, 1, logits, on.slices, tokens, scale, k, partials, out);
}

void launch_divergences(const Launch& on, const Rows& p, const Rows& q, float* partials, float* out) {
  const int64_t size = p.count * on.slices * kPartialWords;
  const PairMemory memory{partials, partials + size, partials + 2 * size};
  launch(on, slice_stats, p.count, on.slices, p, on.tiles, nullptr, 1, 0, memory.p, nullptr);
  launch(on, slice_stats, p.count, on.slices, q, on.tiles, nullptr, 1, 0, memory.q, nullptr);
  launch(on, slice_divergences, p.count, on.slices, p, q, on.tiles, memory);
  launch(on, finish_divergences, p.count, 1, on.slices, memory, out);
}

void launch_advance(const Launch& on, const TrackerState& state, const Batch& batch) {
  launch(on, advance, batch.logits.count, on.slices, state, batch, on.tiles);
}

}  // namespace stepdiv
