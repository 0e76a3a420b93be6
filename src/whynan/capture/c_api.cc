#include "whynan/capture/c_api.h"

#include <algorithm>
#include <utility>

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

// Not inlined, or each use of the result would look the thread's storage up again.
[[gnu::noinline]] ThreadScratch& scratch_of_thread() {
  thread_local ThreadScratch scratch;
  return scratch;
}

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
    work(scratch_of_thread());
  } catch (const std::bad_alloc&) {
    unwatched("ops that whynan had no memory to follow", true);
  } catch (const std::exception&) {
    unwatched("ops that whynan failed to follow; please report this", true);
  }
}

void before(const WhynanCall* call) noexcept {
  if (Recorder::instance().has_clean_inputs(*call)) return;
  guarded(
      [&](ThreadScratch& scratch) { scratch.saved = Recorder::instance().before(scratch.capture(*call)); });
}

bool after(const WhynanCall* call) noexcept {
  bool holds_origins = true;
  guarded([&](ThreadScratch& scratch) {
    const CapturedOp op = scratch.capture(*call);
    std::optional<SavedInputs> saved;
    if (std::any_of(op.inputs.begin(), op.inputs.end(), [](const Operand& input) { return input.written; })) {
      saved = std::exchange(scratch.saved, {});
    }
    holds_origins = Recorder::instance().after(op, saved ? &*saved : nullptr);
  });
  return holds_origins;
}

// From large blocks, for the reason that SiteTable gives. An adapter calls it under a lock of its own.
void* new_storage() noexcept {
  constexpr size_t kBlock = 2048;
  static std::span<TrackedStorage> rest;
  if (rest.empty()) {
    auto* block = new (std::nothrow) TrackedStorage[kBlock];
    if (block == nullptr) return nullptr;
    rest = {block, kBlock};
  }
  return std::exchange(rest, rest.subspan(1)).data();
}

void failed(const WhynanCall* call, const char* message) noexcept {
  guarded([&](ThreadScratch& scratch) {
    scratch.saved = {};
    Recorder::instance().failed(scratch.capture(*call), message);
  });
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
      .new_storage = whynan::new_storage,
      .clear_storage = [](void* storage) { *static_cast<TrackedStorage*>(storage) = {}; },
      .before = whynan::before,
      .after = whynan::after,
      .failed = whynan::failed,
      .unwatched = whynan::unwatched,
      .use_pool = [](int (*threads)(),
                     whynan::ParallelFor pool) { whynan::Recorder::instance().use_pool(threads, pool); },
  };
  return &kApi;
}
