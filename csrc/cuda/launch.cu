// Launches the kernels. The CUDA runtime is linked statically, so torch's may be any version.
#include <stdexcept>

#include "advance.cuh"
#include "closing.cuh"
#include "divergences.cuh"
#include "gradients.cuh"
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
  if (rows == 0) return;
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

void launch_token_stats(const Launch& on, const Rows& logits, const int64_t* tokens, const Scale& scale, int k,
                        float* partials, float* out, SavedRow* saved) {
  const CurrentDevice current(on.device);
  const StatsCall call{logits, tokens, scale, k, on.slices, on.tiles, partials, out, saved};
  launch(on, slice_stats, logits.count, on.slices, call);
  if (on.slices > 1) launch(on, finish_stats, logits.count, 1, call);
}

void launch_divergences(const Launch& on, const Rows& p, const Rows& q, const PairOptions& options,
                        float* partials, float* out, SavedSide* saved) {
  const CurrentDevice current(on.device);
  const PairCall call{p, q, options, on.slices, on.tiles, reinterpret_cast<PairSlice*>(partials), out, saved};
  const int merging = options.measures & kMerging;
  const auto first_pass = merging == 0                 ? slice_pairs<0>
                          : merging == 1 << kKl        ? slice_pairs<1 << kKl>
                          : merging == 1 << kReverseKl ? slice_pairs<1 << kReverseKl>
                                                       : slice_pairs<kMerging>;
  launch(on, first_pass, p.count, on.slices, call);
  if (options.measures & ~kMerging) launch(on, slice_roots, p.count, on.slices, call);
  launch(on, finish_divergences, p.count, 1, call);
}

void launch_stats_backward(const Launch& on, const Rows& logits, const SavedRow* saved, const float* weights,
                           const int64_t* tokens, int count, const Scale& scale, const Rows& out) {
  const CurrentDevice current(on.device);
  launch(on, stats_gradient, logits.count, on.slices, {logits, out, saved, weights, tokens, scale, count, on.tiles});
}

void launch_divergences_backward(const Launch& on, const Rows& own, const Rows& other, int side,
                                 const PairOptions& options, const SavedSide* saved, const float* weights,
                                 float* totals, const Rows& out) {
  const CurrentDevice current(on.device);
  // By its second side a KL's gradient is q − p, whose sum needs no correction.
  if (options.measures == 1 << (side ? kKl : kReverseKl)) totals = nullptr;
  const SideCall call{own, other, out, options, saved, weights, totals, side, on.tiles};
  if (totals) launch(on, side_gradient<false>, own.count, on.slices, call);
  launch(on, side_gradient<true>, own.count, on.slices, call);
}

void launch_advance(const Launch& on, const TrackerState& state, const Batch& batch) {
  const CurrentDevice current(on.device);
  launch(on, advance, batch.logits.count, on.slices, state, batch, on.tiles);
}

void launch_log_normalise(const Launch& on, const Rows& sums, const Rows& out) {
  const CurrentDevice current(on.device);
  launch(on, log_normalise, sums.count, 1, sums, out);
}

}  // namespace stepdiv
