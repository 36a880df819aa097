// stepdiv._cuda: the bindings of the CUDA ops.
#include "../arguments.h"
#include "ops.h"

namespace py = pybind11;
using namespace stepdiv;

namespace {

Launch unpack_launch(const py::tuple& values) {
  Unpacker in(values);
  return {in.next<int>(), in.next<Address>(), in.next<int>(), in.next<int>()};
}

template <typename Op, typename... Arguments>
void without_gil(Op op, const Arguments&... arguments) {
  py::gil_scoped_release release;
  op(arguments...);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("device_type", device_type);
  module.def("problem_with", problem_with);

  module.def("token_stats", [](py::tuple on, py::tuple logits, Address tokens, py::tuple scale, int k,
                               Address partials, Address out, Address saved) {
    without_gil(launch_token_stats, unpack_launch(on), unpack_rows(logits), pointer<const int64_t>(tokens),
                unpack_scale(scale), k, pointer<float>(partials), pointer<float>(out), pointer<SavedRow>(saved));
  });
  module.def("divergences", [](py::tuple on, py::tuple p, py::tuple q, py::tuple options, Address partials,
                               Address out, Address saved) {
    without_gil(launch_divergences, unpack_launch(on), unpack_rows(p), unpack_rows(q), unpack_options(options),
                pointer<float>(partials), pointer<float>(out), pointer<SavedSide>(saved));
  });
  module.def("stats_backward", [](py::tuple on, py::tuple logits, Address saved, Address weights, Address tokens,
                                  int count, py::tuple scale, py::tuple out) {
    without_gil(launch_stats_backward, unpack_launch(on), unpack_rows(logits), pointer<const SavedRow>(saved),
                pointer<const float>(weights), pointer<const int64_t>(tokens), count, unpack_scale(scale),
                unpack_rows(out));
  });
  module.def("divergences_backward", [](py::tuple on, py::tuple own, py::tuple other, int side, py::tuple options,
                                        Address saved, Address weights, Address totals, py::tuple out) {
    without_gil(launch_divergences_backward, unpack_launch(on), unpack_rows(own), unpack_rows(other), side,
                unpack_options(options), pointer<const SavedSide>(saved), pointer<const float>(weights),
                pointer<float>(totals), unpack_rows(out));
  });
  module.def("advance", [](py::tuple on, py::tuple state, py::tuple batch) {
    without_gil(launch_advance, unpack_launch(on), unpack_state(state), unpack_batch(batch));
  });
  module.def("log_normalise", [](py::tuple on, py::tuple sums, py::tuple out) {
    without_gil(launch_log_normalise, unpack_launch(on), unpack_rows(sums), unpack_rows(out));
  });
}
