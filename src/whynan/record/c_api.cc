#include "whynan/record/c_api.h"

#include <algorithm>
#include <utility>

#include "whynan/record/lanes.h"
#include "whynan/record/op_listener.h"
#include "whynan/record/operand_list.h"
#include "whynan/record/sentinel/sentinel.h"

namespace whynan {
namespace {

struct ThreadScratch {
  OperandList inputs;
  OperandList outputs;
  SavedInputs saved;
  // The same for each lane of an op on a device: one of the two.
  struct Started {
    std::shared_ptr<PendingDeviceOp> on_device;
    std::optional<SavedInputs> on_host;
  };
  std::vector<Started> started;

  void drop_saved() {
    if (!saved.sources.empty() || !saved.copies.empty()) saved = {};
  }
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

// A failure of ours costs one op's record, and never the program.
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

// The probes of all the lanes share their launches.
template <class Work>
[[gnu::noinline]] void on_device(const WhynanCall& call, Work work) noexcept {
  guarded([&](ThreadScratch& scratch) {
    HostCopies copies;
    for_each_lane(call, [&](const WhynanCall& lane, size_t index) {
      work(scratch, scratch.capture(lane), index, copies);
    });
  });
  guarded([](ThreadScratch&) { Recorder::instance().launch(); });
}

bool writes(const CapturedOp& op) { return std::ranges::any_of(op.inputs, &Operand::written); }

void before(const WhynanCall* call) noexcept {
  if (touches_device(*call)) {
    return on_device(*call,
                     [](ThreadScratch& scratch, const CapturedOp& op, size_t lane, HostCopies& copies) {
                       Recorder& recorder = Recorder::instance();
                       scratch.started.resize(lane);
                       ThreadScratch::Started& started = scratch.started.emplace_back();
                       if (!writes(op)) return;
                       if (recorder.bring_to_host(copies, op.inputs, {})) {
                         started.on_host = recorder.before(op);
                       } else {
                         started.on_device = recorder.before_on_device(op);
                       }
                     });
  }
  // An op that raised may have left its own, with no call of `after` or `failed`.
  scratch_of_thread().drop_saved();
  if (Recorder::instance().has_clean_inputs(*call)) return;
  guarded(
      [&](ThreadScratch& scratch) { scratch.saved = Recorder::instance().before(scratch.capture(*call)); });
}

bool record(const WhynanCall* call) noexcept {
  if (touches_device(*call)) {
    on_device(*call, [](ThreadScratch& scratch, const CapturedOp& op, size_t lane, HostCopies& copies) {
      Recorder& recorder = Recorder::instance();
      ThreadScratch::Started started;
      if (writes(op) && lane < scratch.started.size()) started = std::exchange(scratch.started[lane], {});
      if (!started.on_device &&
          recorder.bring_to_host(copies, op.inputs, op.outputs, started.on_host.has_value())) {
        recorder.after(op, started.on_host ? &*started.on_host : nullptr);
      } else {
        recorder.after_on_device(op, std::move(started.on_device));
      }
    });
    return true;  // nobody knows yet
  }
  bool holds_origins = true;
  guarded([&](ThreadScratch& scratch) {
    const CapturedOp op = scratch.capture(*call);
    // What is saved may be another op's: autograd clones while an op in place runs.
    SavedInputs* saved = writes(op) ? &scratch.saved : nullptr;
    holds_origins = Recorder::instance().after(op, saved);
    if (saved != nullptr) scratch.drop_saved();
  });
  return holds_origins;
}

bool after(const WhynanCall* call) noexcept {
  bool holds_origins = true;
  with_op_listener(call, call->stack, [&] { holds_origins = record(call); });
  return holds_origins;
}

void exchange(const WhynanCall* given, const WhynanPeers* peers) noexcept {
  WhynanCall call = *given;
  const std::string& op = static_cast<const Op*>(call.op)->name;
  if (op == "broadcast_from_rank") (peers->rank == peers->peer ? call.output_count : call.input_count) = 0;
  guarded([&](ThreadScratch& scratch) {
    Recorder& recorder = Recorder::instance();
    const Exchange exchange = recorder.begin_exchange(op, *peers);
    CapturedOp captured = scratch.capture(call);
    captured.exchange = &exchange;
    if (touches_device(call)) {
      recorder.after_on_device(captured, nullptr);
      recorder.launch();
    } else {
      recorder.after(captured, nullptr);
    }
  });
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

void failed(const WhynanCall* call) noexcept {
  if (touches_device(*call)) {
    return on_device(*call, [&](ThreadScratch& scratch, const CapturedOp& op, size_t, HostCopies& copies) {
      scratch.started.clear();
      if (Recorder::instance().bring_to_host(copies, op.inputs, {})) return Recorder::instance().failed(op);
      Recorder::instance().failed_on_device(op);
    });
  }
  guarded([&](ThreadScratch& scratch) {
    scratch.drop_saved();
    Recorder::instance().failed(scratch.capture(*call));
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
      .clear_storage =
          [](void* storage) {
            TrackedStorage& record = *static_cast<TrackedStorage*>(storage) = TrackedStorage();
            if (whynan::Sentinel::has_skipped_checks()) record.arrival_kind = whynan::BirthKind::kUnchecked;
          },
      .before = whynan::before,
      .after = whynan::after,
      .failed = whynan::failed,
      .exchange = whynan::exchange,
      .unwatched = whynan::unwatched,
      .host_device = []() -> uint8_t { return whynan::host_deferral() > 0 ? 1 : 0; },
      .use_pool =
          [](int (*threads)(), whynan::ParallelFor pool) {
            whynan::Recorder::instance().use_pool(threads, pool);
            whynan::Sentinel::instance().pool_threads = threads;
            whynan::Sentinel::instance().parallel_for = pool;
          },
      .sentinel = whynan::Sentinel::api,
  };
  return &kApi;
}
