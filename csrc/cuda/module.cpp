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

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("device_type", device_type);
  module.def("problem_with", problem_with);

  module.def("token_stats", [](py::tuple on, py::tuple logits, Address tokens, float scale, int k,
                               Address partials, Address out) {
    const Launch launch = unpack_launch(on);
    const Rows rows = unpack_rows(logits);
    py::gil_scoped_release release;
    launch_token_stats(launch, rows, pointer<const int64_t>(tokens), scale, k, pointer<float>(partials),
                       pointer<float>(out));
  });
  module.def("divergences", [](py::tuple on, py::tuple p, py::tuple q, Address partials, Address out) {
    const Launch launch = unpack_launch(on);
    const Rows p_rows = unpack_rows(p), q_rows = unpack_rows(q);
    py::gil_scoped_release release;
    launch_divergences(launch, p_rows, q_rows, pointer<float>(partials), pointer<float>(out));
  });
  module.def("advance", [](py::tuple on, py::tuple state, py::tuple batch) {
    const Launch launch = unpack_launch(on);
    const TrackerState unpacked_state = unpack_state(state);
    const Batch unpacked_batch = unpack_batch(batch);
    py::gil_scoped_release release;
    launch_advance(launch, unpacked_state, unpacked_batch);
  });
}
