#pragma once

#include <atomic>
#include <unordered_map>

#include "whynan/lineage/dependence.h"
#include "whynan/lineage/ledger.h"

namespace whynan {

// Whether UnwrittenMemory has entered it. Every other birth is of a value that is not finite.
inline bool is_finite_garbage(const Birth& birth) {
  return birth.kind == BirthKind::kUninitialised && std::isfinite(birth.value);
}

// Follows floats on the host that were allocated and never written, whatever they hold.
//
// An allocation marks its bytes, and a write clears them. An op that reads marked bytes marks the elements of
// its outputs that depend on them. Where marks reach a result, it enters a birth at the allocation, and a
// sink.
//
// Whatever it cannot follow loses its marks. That is so for memory that unknown code may write, for memory
// whose sampled bytes have changed with no op, and for a site that has used up its share of work.
//
// It knows no runtime. Only `is_empty` may be asked from any thread.
class UnwrittenMemory {
 public:
  [[nodiscard]] bool is_empty() const { return is_empty_; }
  [[nodiscard]] bool has(const Storage* storage) const { return !is_empty_ && marks_.contains(storage); }

  // Before an op that writes in place, while its operands are intact.
  void before(const OpCall& call);
  void after(const OpCall& call, Ledger& ledger);
  // The program uses the tensor as `kind`, by the function `op`.
  void judge(SinkKind kind, std::string_view op, const Operand& tensor, const Moment& now, Ledger& ledger);
  void forget(const Storage* storage);
  void forget_all();

 private:
  struct Sample {
    ByteRange range;
    uint64_t bits = 0;
  };
  // Where marks came from.
  struct Source {
    Moment allocation;
    DType dtype = DType::kUnknown;
    int64_t elements = 0;
    int64_t unwritten = 0;  // of those, when they were first read; 0 until then
    uint32_t first_reader = 0;
    bool is_computed = false;  // and not only moved
  };
  struct Marks {
    // A storage's record may have gone to other memory since.
    uint64_t id = 0;
    const char* start = nullptr;
    int64_t size = 0;
    ByteSet bytes;
    Source source;
    std::vector<Sample> samples;

    void take_samples(bool anew);
    [[nodiscard]] bool has_changed() const;
    [[nodiscard]] Source source_when_read(uint32_t site) const;
  };

  Marks* find(const Operand& operand);
  // The same, unless its memory has changed unseen.
  Marks* find_intact(const Operand& operand);
  // Nothing if no element of it is marked.
  std::optional<MarkedInput> marked_part(const Operand& operand, const Marks& marks);
  void allocate(const OpCall& call);
  void follow(const OpCall& call, Ledger& ledger);
  // Whether it has marked an element that was not.
  bool write(const Operand& output, const ByteSet& dependent, const Source& source);
  void report(const Source& source, SinkKind kind, const Operand& tensor, const Moment& now, Ledger& ledger);
  void charge(const Source& source, int64_t work);
  void close(const Source& source);
  [[nodiscard]] bool is_closed(uint32_t site) const;

  std::unordered_map<const Storage*, Marks> marks_;
  std::atomic<bool> is_empty_ = true;
  std::vector<int64_t> work_by_site_;
  int64_t heavy_work_ = 0;
};

}  // namespace whynan
