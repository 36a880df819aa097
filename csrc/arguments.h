// Turns the tuples of addresses that Python passes into the structs of layout.h.
// Nothing is checked here: stepdiv/core/ops/checks.py has done that.
#pragma once

#include <pybind11/pybind11.h>

#include "layout.h"

namespace stepdiv {

using Address = uintptr_t;

template <typename T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// Reads a tuple's entries in order.
class Unpacker {
 public:
  explicit Unpacker(const pybind11::tuple& values) : values_(values) {}
  template <typename T>
  T next() { return values_[position_++].cast<T>(); }
  template <typename T>
  T* array() { return pointer<T>(next<Address>()); }
  int64_t size() { return next<int64_t>(); }

 private:
  const pybind11::tuple& values_;
  size_t position_ = 0;
};

inline Rows unpack_rows(const pybind11::tuple& values) {
  Unpacker in(values);
  return {in.array<const void>(), in.next<int>(), in.size(), in.size(), in.size(), in.size(),
          in.array<const int64_t>()};
}

inline Scale unpack_scale(const pybind11::tuple& values) {
  Unpacker in(values);
  return {in.next<double>(), in.array<const float>()};
}

inline PairOptions unpack_options(const pybind11::tuple& values) {
  Unpacker in(values);
  return {unpack_scale(in.next<pybind11::tuple>()), in.next<int>(), in.next<double>()};
}

inline TrackerState unpack_state(const pybind11::tuple& values) {
  Unpacker in(values);
  return {in.array<int32_t>(), in.array<float>(), in.array<void>(), in.array<float>(),
          in.array<const int32_t>(), in.array<const int32_t>(), in.array<const float>(),
          in.size(), in.size(), in.size(), in.size(), in.size(), in.size(), in.size(),
          in.next<double>(), in.next<int>()};
}

inline Batch unpack_batch(const pybind11::tuple& values) {
  Unpacker in(values);
  return {unpack_rows(in.next<pybind11::tuple>()), in.array<const int64_t>(), in.size(),
          in.array<const int64_t>(), in.array<const uint8_t>(), in.array<Record>(),
          in.next<int32_t>(), in.next<bool>()};
}

}  // namespace stepdiv
