#pragma once

#include "whynan/lineage/op_call.h"
#include "whynan/record/c_api.h"
#include "whynan/record/repro/batch_labels.h"
#include "whynan/record/repro/cutting.h"

namespace whynan {

inline constexpr int64_t kMaxCaseBytes = int64_t{32} << 20U;

// What WhynanCall::to_python gives: a line with a name for each input that has a storage, each followed by a
// space, and then a Python expression in those names.
struct Spelling {
  std::vector<std::string> names;
  std::string call;
};
Spelling parse_spelling(const char* text);

// An input whose values the op overwrote.
struct Overwritten {
  std::string name;
  DType dtype = DType::kUnknown;
  Shape shape;
  double largest = 0;     // of its magnitudes before, if known
  bool is_saved = false;  // as the op left it
};

// The forward op of a derivative.
struct ForwardCall {
  std::string call;
  std::vector<TensorCopy> inputs;
  std::vector<bool> differentiable;
};

struct Batch {
  std::vector<TensorCopy> tensors;
  std::vector<std::string> notes;  // a line for each, and for what was left out
  DatasetIndices indices;
};

// All that a reproducer is made from.
struct ReproCase {
  enum class Source : uint8_t { kOp, kOutside, kRecord };

  Birth birth;
  Source source = Source::kOp;
  std::string why_none;  // there can be no script
  std::string call;
  std::vector<std::string> names;  // of the call's tensors
  std::vector<TensorCopy> inputs;
  std::vector<Overwritten> overwritten;
  bool is_random = false;
  // The bad value is in this input once the op has run, or else in one of its results.
  std::string written;
  std::optional<size_t> result;  // where there are several
  Shape index;                   // there, after any cut
  std::optional<Window> window;
  std::optional<ForwardCall> forward;
  std::weak_ptr<const Batch> batch;  // which many cases may share
  Shape rows;                        // of the batch that `indices` are of, where a few are to blame
  DatasetIndices indices;

  [[nodiscard]] int64_t bytes() const;
};

// For a birth while lineage follows `call`. Inputs are cut down to `wanted_bytes` where the op allows.
std::optional<ReproCase> take_repro_case(const Birth& birth, const WhynanCall& raw, const OpCall& call,
                                         int64_t wanted_bytes);

// For a birth whose tensors are gone, or were on a device: the one element that its record describes.
ReproCase repro_case_from_record(const Birth& birth, const std::string& op);

}  // namespace whynan
