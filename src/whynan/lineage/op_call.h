#pragma once

#include <algorithm>
#include <functional>
#include <span>

#include "whynan/lineage/taint.h"
#include "whynan/ops/op_rule.h"

namespace whynan {

// Part of a storage that a collective fills. No program reads it before that completes, so it is scanned by
// the first op that does: whynan never waits, and a buffer's old content is never looked at.
struct Receipt {
  Exchange exchange;
  Moment moment;
  int64_t begin = 0;  // in bytes
  int64_t end = 0;
  std::array<OriginPtr, 3> own;  // by class: what this rank can explain by itself
  bool hides_origins = false;    // the storage's taint still describes what this part held before
};

// A comparison that a computed NaN has made false. Its outcome is followed until it is used.
struct Comparison {
  OriginPtr origin;
  uint32_t site = 0;
  int64_t elements = 0;
  int64_t nans = 0;
};

// What lineage remembers of one block of memory, which any number of views may share.
struct Storage {
  ValueId id;
  uint32_t producer = 0;  // the site that last wrote it
  double largest = 0;     // as of that write
  bool scanned = false;   // every non-finite element has an origin
  bool weight = false;
  // How its unscanned content came to be.
  BirthKind arrival_kind = BirthKind::kExternal;
  Moment arrival;
  // Where unknown code first got its address. From then on, that code may read or write it with no op.
  std::optional<Moment> lent;
  std::unique_ptr<Taint> taint;
  OriginPtr decided_by;  // for indices: the NaN that picked them, which does harm once they are used
  uint32_t decided_at = 0;
  std::shared_ptr<const Comparison> compared;  // for truth values, and what is made of them alone
  std::vector<Receipt> receipts;

  [[nodiscard]] bool has_origins() const { return taint || decided_by || compared; }
};

// Where the first element of each class was, in row-major order, in an operand that cannot be read.
struct Landmarks {
  std::array<size_t, 3> first{};
  double first_nan = 0;
};

struct Operand {
  TensorView view;
  Storage* storage = nullptr;  // null for a scalar argument
  int64_t offset = 0;          // of view.data in the storage, in bytes
  int64_t storage_bytes = 0;
  bool differentiable = false;
  bool written = false;                        // an input that the op writes in place
  bool unread = false;                         // an input that the op does not read
  bool may_keep = false;                       // written by unknown code, which may leave any part as it was
  bool read_earlier = false;                   // unread, since the op ran before it was reported
  bool lost = false;                           // an input whose values are gone by the time the op has run
  bool summarised = false;                     // only a record of it is left, as in a dump
  BirthDetail detail = BirthDetail::kElement;  // how much that record says
  Health health;  // of an output, and of an input that cannot be read, as far as it is known
  const Landmarks* landmarks = nullptr;

  [[nodiscard]] bool is_on_device() const { return view.device != Device::kCpu; }
  // If not, lineage goes by `health`, `landmarks` and the call's witnesses.
  [[nodiscard]] bool is_readable() const { return !is_on_device() && !summarised; }
  [[nodiscard]] int64_t elements() const { return element_count(view.shape); }
  [[nodiscard]] bool has_values() const { return !unread && is_inexact(view.dtype); }
  [[nodiscard]] bool covers_storage() const {
    return elements() * info(view.dtype).size == storage_bytes && std::ranges::count(view.strides, 0) == 0;
  }
};

// A non-finite value among an op's inputs.
struct Source {
  size_t operand = 0;
  OriginPtr origin;
  bool is_guess = false;  // it may have come by a way that nobody saw
};

// Runs the op again in float64, with no side effect, and fills `result` with one of its outputs. `inputs` has
// the dense row-major stand-in of each floating-point tensor input, which the op may overwrite. False on
// failure.
using Rerun = std::function<bool(std::span<double* const> inputs, size_t output, std::span<double> result)>;

// One element of an elementwise op, as a device saw it: the first with its pattern of classes.
struct Witness {
  size_t position = 0;
  double result = 0;
  std::vector<std::optional<double>> inputs;  // one for each of the op's
};

struct KernelRun;

struct OpCall {
  OpTraits op;
  Moment moment;
  std::span<Operand> inputs;
  std::span<Operand> outputs;
  Rerun rerun;  // empty where the runtime or the op does not allow it
  std::vector<Source> sources;
  std::span<const Witness> witnesses;
  const Exchange* exchange = nullptr;  // for op_flag::kExchanges
  const KernelRun* inside = nullptr;   // for a kernel that has been interpreted

  [[nodiscard]] bool overwrites(const Operand& input) const {
    return input.storage != nullptr && std::any_of(inputs.begin(), inputs.end(), [&](const Operand& other) {
             return other.written && other.storage == input.storage;
           });
  }
};

// What Lineage::before keeps of the inputs that an op is about to overwrite.
struct SavedInputs {
  struct Copy {
    size_t operand = 0;
    std::vector<char> bytes;
    int64_t first = 0;  // where the element at index 0 is in `bytes`
  };
  std::vector<Source> sources;
  std::vector<Copy> copies;
};

}  // namespace whynan
