#pragma once

#include <atomic>
#include <memory>

#include "whynan/health/scan.h"
#include "whynan/lineage/op_call.h"
#include "whynan/record/site_table.h"
#include "whynan/trace/codec.h"

namespace whynan {

// On the calling thread. Integers and truth values pass unread.
inline Health check_if_inexact(const TensorView& view) {
  if (is_inexact(view.dtype)) return check(view, {.threads = 1});
  return {.known = Health::kCount | Health::kFlags, .count = element_count(view.shape)};
}

// What a measurement may know of the recording.
struct MeasurementContext {
  SiteTable& sites;
  Level level = Level::kOps;
  uint32_t recording = 0;
  std::atomic<bool> is_sampled_step = false;  // every output of this step is summarised
  int (*pool_threads)() = nullptr;
  ParallelFor parallel_for = nullptr;
};

// One thing that is measured of an op's outputs on the host, and stored in its event. A new one derives from
// this, defines the functions that it needs, and joins the list in measurements.cc. They are not virtual, so
// an empty one costs an op nothing.
struct Measurement {
  // For each output, before lineage and outside the recorder's lock, so threads call it at the same time.
  // `is_checked` if the output's health has its flags already.
  void scan(const MeasurementContext& /*context*/, Operand& /*output*/, bool /*is_checked*/,
            OutputView& /*stored*/) const {}
  // For the op, once its site and step are known, under the lock. What it stores must last until its next
  // call.
  void sample(const MeasurementContext& /*context*/, const OpCall& /*call*/,
              std::span<OutputView> /*stored*/) {}
};

// Runs each Measurement in turn.
class Measurements {
 public:
  explicit Measurements(SiteTable& sites);
  ~Measurements();

  void scan(Operand& output, bool is_checked, OutputView& stored) const;
  void sample(const OpCall& call, std::span<OutputView> stored);
  void begin_step(int64_t step);

  MeasurementContext context;

 private:
  struct List;
  std::unique_ptr<List> list_;
};

}  // namespace whynan
