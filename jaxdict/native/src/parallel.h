// Shares a range of items among the threads of XLA's pool.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace jaxdict {

namespace ffi = xla::ffi;

// Calls `work(queue)` on this thread and on the pool's. No thread waits: the last one out sets the future.
template <class Work>
ffi::Future in_parallel(ffi::ThreadPool& pool, Index count, Index grain, Work work) {
  const Index threads = std::max<Index>(1, std::min(pool.num_threads(), (count + grain - 1) / grain));
  ffi::CountDownPromise finished(threads);
  ffi::Future future(finished);
  auto worker = [queue = std::make_shared<Queue>(count, grain), work, finished]() mutable {
    ffi::Error outcome = ffi::Error::Success();
    try {
      work(*queue);
    } catch (const std::exception& error) {
      outcome = ffi::Error(ffi::ErrorCode::kResourceExhausted, error.what());
    }
    finished.CountDown(outcome);
  };
  for (Index thread = 1; thread < threads; ++thread) pool.Schedule(decltype(worker)(worker));
  worker();
  return future;
}

}  // namespace jaxdict
