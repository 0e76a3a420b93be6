#include "whynan/capture/c_api.h"

#include <algorithm>

#include "whynan/capture/operand_list.h"

namespace whynan {
namespace {

struct ThreadScratch {
  OperandList inputs;
  OperandList outputs;
  SavedInputs saved;

  CapturedOp capture(const WhynanCall& call) {
    return {call, inputs.assign({call.inputs, call.input_count}),
            outputs.assign({call.outputs, call.output_count})};
  }
};

thread_local ThreadScratch thread_scratch;

void unwatched(const char* what, bool whole) noexcept {
  try {
    Recorder::instance().unwatched(what, whole);
  } catch (const std::exception&) {  // out of memory: there is no way left to say so
  }
}

// We are a guest: a failure of ours costs one op's record, and never the program.
template <class Work>
void guarded(Work work) noexcept {
  try {
    work(thread_scratch);
  } catch (const std::bad_alloc&) {
    unwatched("ops that whynan had no memory to follow", true);
  } catch (const std::exception&) {
    unwatched("ops that whynan failed to follow; please report this", true);
  }
}

void before(const WhynanCall* call) noexcept {
  guarded(
      [&](ThreadScratch& scratch) { scratch.saved = Recorder::instance().before(scratch.capture(*call)); });
}

void after(const WhynanCall* call) noexcept {
  guarded([&](ThreadScratch& scratch) {
    const CapturedOp op = scratch.capture(*call);
    if (std::none_of(op.inputs.begin(), op.inputs.end(),
                     [](const Operand& input) { return input.written; })) {
      return Recorder::instance().after(op, nullptr);
    }
    SavedInputs saved = std::move(scratch.saved);
    Recorder::instance().after(op, &saved);
  });
}

void failed(const WhynanCall* call, const char* message) noexcept {
  guarded([&](ThreadScratch& scratch) { Recorder::instance().failed(scratch.capture(*call), message); });
}

}  // namespace
}  // namespace whynan

const WhynanApi* whynan_api() {
  using whynan::DType;
  using whynan::TrackedStorage;
  static constexpr WhynanApi kApi{
      .dtype_named =
          [](const char* name) {
            return static_cast<uint8_t>(whynan::dtype_named(name).value_or(DType::kUnknown));
          },
      .new_storage = []() -> void* { return new (std::nothrow) TrackedStorage; },
      .free_storage = [](void* storage) { delete static_cast<TrackedStorage*>(storage); },
      .before = whynan::before,
      .after = whynan::after,
      .failed = whynan::failed,
      .unwatched = whynan::unwatched,
      .use_pool = [](int (*threads)(),
                     whynan::ParallelFor pool) { whynan::Recorder::instance().use_pool(threads, pool); },
  };
  return &kApi;
}
