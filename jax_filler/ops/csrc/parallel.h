// Shares work with XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>

#include "problems.h"
#include "xla/ffi/api/ffi.h"

namespace jax_filler {

namespace ffi = xla::ffi;

// Work is counted in rough processor cycles. A thread is woken only for this much of it.
constexpr int64_t kCyclesPerThread = 50'000;
constexpr int64_t kCyclesPerPart = 25'000;
constexpr int64_t kMaxPartsPerThread = 32;

inline ffi::Future Finished(ffi::Error error = ffi::Error::Success()) {
  ffi::Promise promise;
  ffi::Future future(promise);
  error.success() ? promise.SetAvailable() : promise.SetError(std::move(error));
  return future;
}

// Calls `work(part, parts)` for every part. The caller takes parts too and never waits, so a busy
// or slow pool delays nothing and cannot deadlock.
template <class Work>
ffi::Future InParallel(ffi::ThreadPool& pool, int64_t cycles, int64_t most_parts, Work work) {
  const auto guarded = [work](int64_t part, int64_t parts) {
    try {
      work(part, parts);
      return ffi::Error::Success();
    } catch (const std::bad_alloc&) {
      return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory in a sparse kernel");
    }
  };
  const int64_t threads = std::min({pool.num_threads(), cycles / kCyclesPerThread, most_parts});
  if (threads < 2) return Finished(guarded(0, 1));

  const int64_t parts =
      std::min({cycles / kCyclesPerPart, threads * kMaxPartsPerThread, most_parts});
  ffi::CountDownPromise done(parts);
  ffi::Future future(done);
  auto take_parts = [=, next = std::make_shared<std::atomic<int64_t>>(0)]() mutable {
    for (int64_t part; (part = next->fetch_add(1, std::memory_order_relaxed)) < parts;) {
      done.CountDown(guarded(part, parts));
    }
  };
  for (int64_t helper = 1; helper < threads; ++helper) {
    pool.Schedule(decltype(take_parts)(take_parts));
  }
  take_parts();
  return future;
}

template <class Work>
ffi::Future InParallel(ffi::ThreadPool& pool, int64_t cycles, Work work) {
  return InParallel(pool, cycles, INT64_MAX, work);
}

// The first row of a part, such that parts have about as many entries plus rows. The search is
// monotonic in `part` even if indptr is not sorted, so each row has exactly one owner.
inline int64_t FirstRow(const Pattern& pattern, int64_t part, int64_t parts) {
  if (part == parts) return pattern.n_rows;
  const int64_t target = (pattern.Start(pattern.n_rows) + pattern.n_rows) * part / parts;
  int64_t low = 0, high = pattern.n_rows;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (pattern.Start(middle) + middle < target) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace jax_filler
