// The kernels. Each is a .cc file, which is compiled once for each instruction set.
#pragma once

#include <algorithm>
#include <atomic>

#include "conv/tasks.h"
#include "tasks.h"

namespace jaxdict {

// The items of a task, which its threads take a few at a time.
class Queue {
 public:
  Queue(Index count, Index grain) : count_(count), grain_(grain) {}

  bool take(Index& begin, Index& end) {
    begin = next_.fetch_add(grain_, std::memory_order_relaxed);
    end = std::min(begin + grain_, count_);
    return begin < count_;
  }

 private:
  const Index count_, grain_;
  std::atomic<Index> next_{0};
};

#define JAXDICT_DECLARE_KERNEL(Task)               \
  void work_on(const Task<float>& task, Queue& queue); \
  void work_on(const Task<double>& task, Queue& queue);

#define JAXDICT_DECLARE_KERNELS(instructions) \
  namespace instructions {                    \
  JAXDICT_DECLARE_KERNEL(BayesTask)           \
  JAXDICT_DECLARE_KERNEL(CombiningTask)       \
  JAXDICT_DECLARE_KERNEL(ConvLassoTask)       \
  JAXDICT_DECLARE_KERNEL(ConvStatisticsTask)  \
  JAXDICT_DECLARE_KERNEL(ConvSupportTask)     \
  JAXDICT_DECLARE_KERNEL(ConvSynthesisTask)   \
  JAXDICT_DECLARE_KERNEL(KsvdTask)            \
  JAXDICT_DECLARE_KERNEL(LassoTask)           \
  JAXDICT_DECLARE_KERNEL(MatchingTask)        \
  JAXDICT_DECLARE_KERNEL(OmpTask)             \
  JAXDICT_DECLARE_KERNEL(SupportTask)         \
  JAXDICT_DECLARE_KERNEL(SweepTask)           \
  }

JAXDICT_DECLARE_KERNELS(baseline)
JAXDICT_DECLARE_KERNELS(avx2)
JAXDICT_DECLARE_KERNELS(avx512)

}  // namespace jaxdict
