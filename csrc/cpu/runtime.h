// Where the kernels run: on which instruction set, and on which threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "blocks.h"

namespace stepdiv {

// torch's exported `torch_parallel_for`. Its pool is used so that no second one competes with it.
using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);

struct Runtime {
  const BlockKernels* kernels;
  ParallelFor parallel_for;
  int threads;
};

// Subnormal results take a slow path on x86, and none of them can affect a sum.
class FlushToZero {
#ifdef __x86_64__
 public:
  FlushToZero() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8000); }
  ~FlushToZero() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#endif
};

// Runs body(i) for each i below count. Each thread has a range of its own, the same in every call,
// so what it wrote last time is still in its cache. It then helps with the others' ranges, `grain`
// at a time, so that a thread that starts late, or shares its core, does not hold up the rest.
template <typename Body>
void spread_over_threads(const Runtime& runtime, int64_t count, int64_t grain, Body body) {
  constexpr int64_t kMostRanges = 64;
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  } ranges[kMostRanges];
  const int64_t threads = std::clamp<int64_t>((count + grain - 1) / grain, 1, runtime.threads);
  const int64_t parts = std::min(threads, kMostRanges);
  for (int64_t i = 0; i < parts; ++i) {
    ranges[i].next.store(count * i / parts, std::memory_order_relaxed);
    ranges[i].end = count * (i + 1) / parts;
  }
  std::atomic<bool> failed{false};
  auto work = [&](int64_t thread) {
    [[maybe_unused]] FlushToZero flush;
    try {
      for (int64_t turn = 0; turn < parts; ++turn) {
        Range& range = ranges[(thread + turn) % parts];
        for (int64_t start; range.next.load(std::memory_order_relaxed) < range.end &&
                            (start = range.next.fetch_add(grain, std::memory_order_relaxed)) < range.end;) {
          for (int64_t i = start; i < std::min(start + grain, range.end); ++i) body(i);
        }
      }
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  };
  const auto run = [](int64_t thread, int64_t, void* context) { (*static_cast<decltype(work)*>(context))(thread); };
  if (threads == 1) work(0);
  else if (runtime.parallel_for(0, threads, 1, run, &work) != 0) failed = true;
  if (failed) throw std::bad_alloc();
}

// One row of logits, cut into blocks, with the threads that may work on it.
struct Row {
  Runtime runtime;
  const char* data;
  int dtype;
  int64_t stride, width;

  Row(const Runtime& on, const Rows& rows, int64_t r)
      : runtime(on), data(rows.row(r)), dtype(rows.dtype), stride(rows.column_stride), width(rows.width) {}

  int64_t blocks() const { return (width + kBlock - 1) / kBlock; }

  Span span(int64_t start, int64_t length) const {
    return {data + start * stride * (dtype == kFloat32 ? 4 : 2), dtype, stride, std::min(length, width - start)};
  }

  Span block(int64_t b) const { return span(b * kBlock, kBlock); }

  float entry(int64_t i) const {
    float value;
    runtime.kernels->widen(span(i, 1), &value);
    return value;
  }

  template <typename Body>
  void each_block(Body body) const {
    spread_over_threads(runtime, blocks(), 4, body);
  }
};

// Runs body(r, runtime) for each row. Many rows get a thread each; a few share all the threads.
template <typename Body>
void each_row(const Runtime& runtime, int64_t count, int64_t width, Body body) {
  Runtime alone = runtime;
  alone.threads = 1;
  if (2 * count <= runtime.threads) {
    spread_over_threads(alone, count, 1, [&](int64_t r) { body(r, runtime); });
  } else {
    const int64_t grain = std::max<int64_t>(1, 4 * kBlock / width);
    spread_over_threads(runtime, count, grain, [&](int64_t r) { body(r, alone); });
  }
}

// Working memory that stays with its thread, aligned to a cache line. `Use` tells uses apart.
template <typename T, typename Use = T>
T* scratch(int64_t count) {
  thread_local std::vector<T> memory;
  if (static_cast<int64_t>(memory.size()) < count + 64) memory.resize(count + 64);
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t{63});
}

}  // namespace stepdiv
