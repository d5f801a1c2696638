// The library's entry points: takes XLA's calls, and hands each to the kernel for this CPU's instruction set.
#include <cstdlib>
#include <string_view>

#include "parallel.h"

#define JAXDICT_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxdict {
namespace {

// The best set that this CPU has, or a lesser one named by JAXDICT_INSTRUCTIONS.
std::string_view detect_instructions() {
#ifdef __x86_64__
  const char* setting = std::getenv("JAXDICT_INSTRUCTIONS");
  const std::string_view limit = setting ? setting : "";
  if (limit != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
    return wide && limit != "avx2" ? "avx512" : "avx2";
  }
#endif
  return "baseline";
}

std::string_view instructions() {
  static const std::string_view chosen = detect_instructions();
  return chosen;
}

template <class Task>
ffi::Future start(ffi::ThreadPool& pool, Task task) {
  return in_parallel(pool, task.count, task.grain(), [task](Queue& queue) {
#ifdef __x86_64__
    if (instructions() == "avx512") return avx512::work_on(task, queue);
    if (instructions() == "avx2") return avx2::work_on(task, queue);
#endif
    baseline::work_on(task, queue);
  });
}

Buffer::Type type_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Buffer::kFloat;
    case ffi::F64: return Buffer::kDouble;
    case ffi::S32: return Buffer::kInt32;
    case ffi::PRED: return Buffer::kBool;
    default: return Buffer::kOther;
  }
}

Buffer describe(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {type_of(buffer), buffer.untyped_data(), {shape.begin(), shape.end()}};
}

Buffers gather(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  Buffers buffers;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    buffers.arguments.push_back(describe(*arguments.get<ffi::AnyBuffer>(i)));
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    buffers.results.push_back(describe(**results.get<ffi::AnyBuffer>(i)));
  }
  return buffers;
}

// The first argument's type sets the precision.
template <template <class> class Task, class... Settings>
ffi::Future handle(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                   Settings... settings) {
  try {
    const Buffers buffers = gather(arguments, results);
    if (Buffers(buffers).argument().type == Buffer::kDouble) return start(pool, Task<double>(buffers, settings...));
    return start(pool, Task<float>(buffers, settings...));
  } catch (const std::exception& error) {
    ffi::Promise promise;
    ffi::Future future(promise);
    promise.SetError(ffi::Error::InvalidArgument(error.what()));
    return future;
  }
}

auto binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets(); }

XLA_FFI_DEFINE_HANDLER(kOmp, (handle<OmpTask, bool, bool>),
                       binding().Attr<bool>("positive").Attr<bool>("order_recursive"));
XLA_FFI_DEFINE_HANDLER(kLasso, (handle<LassoTask, Index, bool, Index>),
                       binding().Attr<Index>("form").Attr<bool>("positive").Attr<Index>("max_steps"));
XLA_FFI_DEFINE_HANDLER(kBayes, (handle<BayesTask, Index, Index>),
                       binding().Attr<Index>("rule").Attr<Index>("steps"));
XLA_FFI_DEFINE_HANDLER(kSupport, handle<SupportTask>, binding());
XLA_FFI_DEFINE_HANDLER(kSweep, (handle<SweepTask, bool>), binding().Attr<bool>("positive"));
XLA_FFI_DEFINE_HANDLER(kKsvd, (handle<KsvdTask, double, bool, bool>),
                       binding().Attr<double>("damping").Attr<bool>("refit").Attr<bool>("positive"));
XLA_FFI_DEFINE_HANDLER(kMatching, (handle<MatchingTask, Index>), binding().Attr<Index>("width"));
XLA_FFI_DEFINE_HANDLER(kCombining, handle<CombiningTask>, binding());
XLA_FFI_DEFINE_HANDLER(kConvLasso, (handle<ConvLassoTask, bool, Index>),
                       binding().Attr<bool>("positive").Attr<Index>("max_steps"));
XLA_FFI_DEFINE_HANDLER(kConvSupport, handle<ConvSupportTask>, binding());
XLA_FFI_DEFINE_HANDLER(kConvSynthesis, handle<ConvSynthesisTask>, binding());
XLA_FFI_DEFINE_HANDLER(kConvStatistics, handle<ConvStatisticsTask>, binding());

}  // namespace

JAXDICT_EXPORT XLA_FFI_Error* jaxdict_omp(XLA_FFI_CallFrame* frame) { return kOmp(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_lasso(XLA_FFI_CallFrame* frame) { return kLasso(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_bayes(XLA_FFI_CallFrame* frame) { return kBayes(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_support(XLA_FFI_CallFrame* frame) { return kSupport(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_sweep(XLA_FFI_CallFrame* frame) { return kSweep(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_ksvd(XLA_FFI_CallFrame* frame) { return kKsvd(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_matching(XLA_FFI_CallFrame* frame) { return kMatching(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_combining(XLA_FFI_CallFrame* frame) { return kCombining(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_conv_lasso(XLA_FFI_CallFrame* frame) { return kConvLasso(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_conv_support(XLA_FFI_CallFrame* frame) { return kConvSupport(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_conv_synthesis(XLA_FFI_CallFrame* frame) { return kConvSynthesis(frame); }
JAXDICT_EXPORT XLA_FFI_Error* jaxdict_conv_statistics(XLA_FFI_CallFrame* frame) { return kConvStatistics(frame); }
JAXDICT_EXPORT const char* jaxdict_instructions() { return instructions().data(); }
JAXDICT_EXPORT const char* jaxdict_jaxlib_version() { return JAXDICT_JAXLIB_VERSION; }

}  // namespace jaxdict
