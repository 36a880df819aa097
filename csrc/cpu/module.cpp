// stepdiv._cpu: the bindings of the CPU ops.
#include <pybind11/stl.h>

#include <string>

#include "../arguments.h"
#include "ops.h"

namespace py = pybind11;
using namespace stepdiv;

namespace {

// The instruction sets that this processor has, best first.
std::vector<const BlockKernels*> supported() {
  std::vector<const BlockKernels*> found;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) found.push_back(&kAvx512);
  if (avx2) found.push_back(&kAvx2);
#endif
  found.push_back(&kBaseline);
  return found;
}

const BlockKernels* chosen = nullptr;
ParallelFor parallel_for = nullptr;

Runtime runtime(int threads) { return {chosen, parallel_for, parallel_for ? threads : 1}; }

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  chosen = supported().front();

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const BlockKernels* kernels : supported()) names.push_back(kernels->name);
    return names;
  });
  module.def("instruction_set", [] { return chosen->name; });
  module.def("use_instruction_set", [](const std::string& name) {
    for (const BlockKernels* kernels : supported()) {
      if (name == kernels->name) return void(chosen = kernels);
    }
    throw py::value_error("this processor does not have the instruction set '" + name + "'");
  });
  module.def("use_thread_pool", [](Address address) { parallel_for = reinterpret_cast<ParallelFor>(address); });

  module.def("token_stats", [](py::tuple logits, Address tokens, py::tuple scale, int64_t k, Address out,
                               Address saved, int threads) {
    const Rows rows = unpack_rows(logits);
    const Scale scales = unpack_scale(scale);
    py::gil_scoped_release release;
    token_stats(runtime(threads), rows, pointer<const int64_t>(tokens), scales, k, pointer<float>(out),
                pointer<SavedRow>(saved));
  });
  module.def("divergences", [](py::tuple p, py::tuple q, py::tuple options, Address out, Address saved, int threads) {
    const Rows p_rows = unpack_rows(p), q_rows = unpack_rows(q);
    const PairOptions unpacked = unpack_options(options);
    py::gil_scoped_release release;
    divergences(runtime(threads), p_rows, q_rows, pointer<float>(out), pointer<SavedSide>(saved), unpacked);
  });
  module.def("stats_backward", [](py::tuple logits, Address saved, Address weights, Address tokens, int64_t count,
                                  py::tuple scale, py::tuple out, int threads) {
    const Rows rows = unpack_rows(logits), out_rows = unpack_rows(out);
    const Scale scales = unpack_scale(scale);
    py::gil_scoped_release release;
    stats_backward(runtime(threads), rows, pointer<const SavedRow>(saved), pointer<const float>(weights),
                   pointer<const int64_t>(tokens), count, scales, out_rows);
  });
  module.def("divergences_backward", [](py::tuple p, py::tuple q, Address saved, Address weights, py::tuple p_out,
                                        py::tuple q_out, py::tuple options, int threads) {
    const Rows logits[2] = {unpack_rows(p), unpack_rows(q)}, out[2] = {unpack_rows(p_out), unpack_rows(q_out)};
    const PairOptions unpacked = unpack_options(options);
    py::gil_scoped_release release;
    divergences_backward(runtime(threads), logits, pointer<const SavedSide>(saved), pointer<const float>(weights), out,
                         unpacked);
  });
  module.def("log_normalise", [](py::tuple sums, py::tuple out, int threads) {
    const Rows sum_rows = unpack_rows(sums), out_rows = unpack_rows(out);
    py::gil_scoped_release release;
    log_normalise(runtime(threads), sum_rows, out_rows);
  });
  module.def("advance", [](py::tuple state, py::tuple batch, int threads) {
    const TrackerState unpacked_state = unpack_state(state);
    const Batch unpacked_batch = unpack_batch(batch);
    py::gil_scoped_release release;
    advance(runtime(threads), unpacked_state, unpacked_batch);
  });
}
