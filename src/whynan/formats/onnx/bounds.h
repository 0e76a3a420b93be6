#pragma once

#include <functional>

#include "whynan/formats/onnx/growth.h"

namespace whynan::onnx {

// The bytes of a stored tensor, which last until the next call. They are empty for one that lists its
// elements, and there are none for one that cannot be read.
using ReadStored = std::function<std::optional<std::string_view>(std::string_view name, const Stored&)>;

// What a node needs of an operand, if it is to hide nothing.
enum class Need : uint8_t {
  // A probe on the operand itself shows whether these hold.
  kNoNan,
  kFinite,
  // These are made to hold, by a check on the size of earlier values.
  kNoNanInFusion,
  kSafeToSquare,
  kFiniteAndSafeToSquare,
};

// Finds the few values of a model that have to be checked in each run.
//
// If the feeds are finite and moderate, the stored weights bound every value that sums and products make of
// them. A need that those bounds meet costs nothing. Where they have grown too wide, or an op such as Log has
// no bound, one value is checked to be moderate as well, and the bounds start again from there.
class Bounds {
 public:
  static constexpr size_t kOmitted = SIZE_MAX;

  enum class Place : uint8_t {
    kMain,
    kInner,
    kClosed,  // in a body that can take no more outputs
  };

  struct Value {
    std::string_view name;
    graph::Type type;
    Place place = Place::kMain;
    bool is_feed = false;
    const Stored* stored = nullptr;
    const Step* step = nullptr;
    Growth growth = Growth::kUnknown;
    std::vector<size_t> operands;  // each was added before it
    std::string_view use;          // its name in a node that takes it
  };

  struct Checks {
    std::vector<size_t> feeds;  // these and `sized` have to be finite, and no larger than `limit`
    std::vector<size_t> sized;
    std::vector<size_t> probed;  // these only have to be finite
    double limit = 0;
    bool rests_on_weights = false;
  };

  size_t add(Value value);
  void note_use(size_t value, std::string_view use);
  void require(size_t value, Need need);
  [[nodiscard]] const Value& at(size_t value) const { return values_.at(value); }

  // Reads the weights, if anything is required.
  Checks solve(const ReadStored& read);

 private:
  void check_feeds_that_matter();
  [[nodiscard]] Bound computed(size_t index) const;
  const Bound& bound_of(size_t value);
  [[nodiscard]] size_t value_to_check(size_t value, Need need) const;
  std::optional<std::vector<size_t>> probes_at(double limit);

  std::vector<Value> values_;
  std::vector<std::pair<size_t, Need>> needs_;
  std::map<size_t, Bound> weights_;
  std::vector<bool> is_checked_;
  std::vector<Bound> bounds_;  // of the first values, as far as they are known
  double limit_ = 0;
};

}  // namespace whynan::onnx
