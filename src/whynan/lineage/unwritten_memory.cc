#include "whynan/lineage/unwritten_memory.h"

#include <algorithm>
#include <cstring>

#include "whynan/lineage/lineage.h"

namespace whynan {
namespace {

using namespace op_flag;

// Work is counted in elements. These bound what a healthy program pays, however long it runs.
constexpr int64_t kWorkOfASite = int64_t{1} << 24U;
constexpr int64_t kWorkOfAnAllocation = 512;
// All sites together may spend only so much on pieces of work above the least.
constexpr int64_t kHeavyWork = int64_t{1} << 26U;
constexpr int64_t kLeastHeavyWork = 1024;
// Few, since reading one maps a page.
constexpr int64_t kSamples = 16;

const char* start_of(const Operand& operand) {
  return static_cast<const char*>(operand.view.data) - operand.offset;
}

ByteRange extent_of(const Operand& operand) {
  const auto [low, high] = byte_range(operand.view);
  return {operand.offset + low, operand.offset + high};
}

uint64_t bits_at(const char* start, ByteRange range) {
  uint64_t bits = 0;
  std::memcpy(&bits, start + range.low, static_cast<size_t>(range.high - range.low));
  return bits;
}

// Whether any of its operands may be written in a way that it does not tell.
bool may_write_unseen(const OpCall& call) {
  return call.exchange != nullptr || call.op.is_opaque || call.op.is(kExchanges) ||
         std::ranges::any_of(call.inputs, &Operand::may_keep);
}

bool picks_indices(const OpCall& call) {
  return call.op.is(kDecides) && !call.op.is(kMoves | kElementwise) && call.outputs.size() == 1 &&
         call.outputs[0].view.dtype == DType::kInt64;
}

}  // namespace

void UnwrittenMemory::Marks::take_samples(bool anew) {
  const auto add = [&](int64_t low, const ByteRange& within) {
    const ByteRange range{low, std::min<int64_t>(low + sizeof(uint64_t), within.high)};
    samples.push_back({range, bits_at(start, range)});
  };
  const ByteRange& first = bytes.ranges().front();
  if (!anew && !samples.empty()) {
    // A buffer is most often filled in order.
    if (samples.front().range.low == first.low) return;
    if (std::ssize(samples) > kSamples) samples.erase(samples.begin());
    add(first.low, first);
    std::rotate(samples.begin(), samples.end() - 1, samples.end());
    return;
  }
  samples.clear();
  samples.reserve(kSamples + 1);
  const int64_t spacing = std::max<int64_t>((bytes.bytes() + kSamples - 1) / kSamples, sizeof(uint64_t));
  int64_t skip = 0;
  for (const ByteRange& range : bytes.ranges()) {
    for (; range.low + skip < range.high; skip += spacing) add(range.low + skip, range);
    skip -= range.high - range.low;
  }
}

bool UnwrittenMemory::Marks::has_changed() const {
  return std::ranges::any_of(
      samples, [&](const Sample& sample) { return bits_at(start, sample.range) != sample.bits; });
}

UnwrittenMemory::Source UnwrittenMemory::Marks::source_when_read(uint32_t site) const {
  Source read = source;
  if (read.unwritten == 0) {
    read.unwritten = std::clamp<int64_t>(bytes.bytes() / info(source.dtype).size, 1, source.elements);
    read.first_reader = site;
  }
  return read;
}

bool UnwrittenMemory::is_closed(uint32_t site) const {
  return site < work_by_site_.size() && work_by_site_[site] > kWorkOfASite;
}

void UnwrittenMemory::charge(const Source& source, int64_t work) {
  const uint32_t site = source.allocation.site;
  if (site >= work_by_site_.size()) work_by_site_.resize(2 * site + 1);
  if (work >= kLeastHeavyWork) heavy_work_ += work;
  work_by_site_[site] += work >= kLeastHeavyWork && heavy_work_ > kHeavyWork ? kWorkOfASite + 1 : work;
}

void UnwrittenMemory::close(const Source& source) {
  charge(source, 0);
  work_by_site_[source.allocation.site] = kWorkOfASite + 1;
}

void UnwrittenMemory::forget(const Storage* storage) {
  marks_.erase(storage);
  is_empty_ = marks_.empty();
}

void UnwrittenMemory::forget_all() {
  marks_.clear();
  work_by_site_.clear();
  heavy_work_ = 0;
  is_empty_ = true;
}

UnwrittenMemory::Marks* UnwrittenMemory::find(const Operand& operand) {
  const auto found = marks_.find(operand.storage);
  if (found == marks_.end() || operand.elements() == 0) return nullptr;
  Marks& marks = found->second;
  if (marks.id == operand.storage->id.storage && marks.start == start_of(operand) &&
      marks.size == operand.storage_bytes && !operand.storage->lent &&
      !is_closed(marks.source.allocation.site))
    return &marks;
  forget(operand.storage);
  return nullptr;
}

UnwrittenMemory::Marks* UnwrittenMemory::find_intact(const Operand& operand) {
  Marks* marks = find(operand);
  if (marks == nullptr || !marks->has_changed()) return marks;
  // The next block from that site may be this one again, and be given the very values that it holds.
  if (marks->source.unwritten == 0) close(marks->source);
  forget(operand.storage);
  return nullptr;
}

std::optional<MarkedInput> UnwrittenMemory::marked_part(const Operand& operand, const Marks& marks) {
  const ByteRange extent = extent_of(operand);
  if (marks.bytes.touching(extent).empty()) return std::nullopt;
  MarkedInput part{.bytes = &marks.bytes, .is_whole = true, .is_computed = marks.source.is_computed};
  if (marks.bytes.covers(extent)) return part;
  const std::optional<ByteSet> own = ByteSet::of(operand.view, operand.offset);
  charge(marks.source, own ? std::ssize(own->ranges()) : ByteSet::kMaxRanges);
  const auto is_touched = [&](const ByteRange& range) { return !marks.bytes.touching(range).empty(); };
  if (!own || std::ranges::none_of(own->ranges(), is_touched)) return std::nullopt;
  part.is_whole =
      std::ranges::all_of(own->ranges(), [&](const ByteRange& range) { return marks.bytes.covers(range); });
  return part;
}

void UnwrittenMemory::allocate(const OpCall& call) {
  for (const Operand& output : call.outputs) {
    // Code that fills integers by their address is not reported.
    if (!is_inexact(output.view.dtype) || output.elements() == 0 || is_closed(call.moment.site)) continue;
    const Source source{call.moment, output.view.dtype, output.elements()};
    charge(source, kWorkOfAnAllocation);
    write(output, ByteSet::of({extent_of(output)}), source);
  }
}

bool UnwrittenMemory::write(const Operand& output, const ByteSet& dependent, const Source& source) {
  Marks* marks = find(output);
  bool has_grown = !dependent.empty();
  if (marks != nullptr && dependent.empty() && output.covers_storage() && is_dense(output.view)) {
    forget(output.storage);
    return false;
  }
  if (marks != nullptr) {
    has_grown = !std::ranges::all_of(dependent.ranges(),
                                     [&](const ByteRange& range) { return marks->bytes.covers(range); });
    const ByteSet written =
        ByteSet::of(output.view, output.offset).value_or(ByteSet::of({extent_of(output)}));
    charge(marks->source, std::ssize(written.ranges()) + std::ssize(marks->bytes.ranges()));
    marks->bytes.remove(written);
    std::erase_if(marks->samples, [&](const Sample& sample) { return !marks->bytes.covers(sample.range); });
    marks = find_intact(output);
  }
  if (!dependent.empty()) {
    if (marks == nullptr) {
      marks =
          &(marks_[output.storage] = {output.storage->id.storage, start_of(output), output.storage_bytes});
      is_empty_ = false;
    }
    marks->bytes.add(dependent);
    marks->source = source;
  }
  if (marks == nullptr) return false;
  if (marks->bytes.empty() || std::ssize(marks->bytes.ranges()) > ByteSet::kMaxRanges) {
    forget(output.storage);
  } else {
    marks->take_samples(!dependent.empty());
  }
  return has_grown;
}

void UnwrittenMemory::report(const Source& source, SinkKind kind, const Operand& tensor, const Moment& now,
                             Ledger& ledger) {
  if (is_closed(source.allocation.site)) return;
  close(source);
  const OriginPtr origin = ledger.give_birth({.record = {.kind = BirthKind::kUninitialised,
                                                         .dtype = source.dtype,
                                                         .shape = {source.elements},
                                                         .count = source.unwritten,
                                                         .detail = BirthDetail::kCounts}},
                                             source.allocation);
  const Birth& birth = origin->birth->record;
  ledger.add_sink(birth, {.birth = birth.id,
                          .sequence = now.sequence,
                          .site = now.site,
                          .step = now.step,
                          .kind = kind,
                          .path = {{source.first_reader}},
                          .elements = tensor.elements(),
                          .intent = origin->birth->silenced ? Intent::kSilenced : Intent::kComputed});
}

void UnwrittenMemory::follow(const OpCall& call, Ledger& ledger) {
  std::vector<MarkedInput> marked;
  Source source;
  int best = -1;
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const Operand& input = call.inputs[index];
    const Marks* marks = input.unread ? nullptr : call.overwrites(input) ? find(input) : find_intact(input);
    // What the forward pass has dropped gets a gradient of 0.
    if (marks == nullptr ||
        (call.moment.phase == Phase::kBackward && marks->source.allocation.phase != Phase::kBackward))
      continue;
    std::optional<MarkedInput> part = marked_part(input, *marks);
    if (!part) continue;
    part->operand = index;
    marked.push_back(*part);
    // A target that is being filled is the least likely cause.
    if (const int rank = (input.written ? 0 : 2) + (part->is_whole ? 1 : 0); rank > best) {
      best = rank;
      source = marks->source_when_read(call.moment.site);
    }
  }
  // Looking at a later operand may have dropped the marks of an earlier one.
  std::erase_if(marked, [&](const MarkedInput& part) { return !has(call.inputs[part.operand].storage); });

  std::vector<ByteSet> dependent(marked.empty() ? 0 : call.outputs.size());
  if (!marked.empty()) {
    const Operand& first = call.inputs[marked[0].operand];
    if (call.op.is(kEscapes)) report(source, SinkKind::kEscape, first, call.moment, ledger);
    if (picks_indices(call) && marked[0].is_whole && marked[0].operand == 0)
      report(source, SinkKind::kDecision, first, call.moment, ledger);
    int64_t work = 0;
    for (size_t index = 0; index < dependent.size(); ++index) {
      if (call.outputs[index].elements() > 0) dependent[index] = dependent_bytes(call, marked, index, work);
    }
    charge(source, work);
    source.is_computed |= !call.op.is(kMoves | kCasts);
  }
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    const Operand& output = call.outputs[index];
    const bool has_grown = write(output, marked.empty() ? ByteSet() : dependent[index], source);
    if (has_grown && output.storage->weight && call.moment.phase == Phase::kOptimizer &&
        call.overwrites(output))
      report(source, SinkKind::kWeight, output, call.moment, ledger);
  }
}

void UnwrittenMemory::before(const OpCall& call) {
  if (is_empty_) return;
  for (const Operand& input : call.inputs) find_intact(input);
}

void UnwrittenMemory::after(const OpCall& call, Ledger& ledger) {
  if (call.op.is(kAllocates)) return allocate(call);
  const auto is_known = [&](const Operand& operand) { return has(operand.storage); };
  if (is_empty_ ||
      (std::ranges::none_of(call.inputs, is_known) && std::ranges::none_of(call.outputs, is_known)))
    return;
  if (may_write_unseen(call) || call.op.is(kIntroduces)) {
    for (const Operand& input : call.inputs) forget(input.storage);
    for (const Operand& output : call.outputs) forget(output.storage);
    return;
  }
  OpCall settled = call;
  Lineage::settle_traits(settled);
  follow(settled, ledger);
}

void UnwrittenMemory::judge(SinkKind kind, std::string_view op, const Operand& tensor, const Moment& now,
                            Ledger& ledger) {
  const Marks* marks = is_empty_ ? nullptr : find_intact(tensor);
  if (marks == nullptr) return;
  // An array shares its memory, so a program also makes one in order to fill it. A file may keep spare room.
  const bool shares = op == "numpy" || op == "dlpack" || kind == SinkKind::kHandoff;
  const bool is_read = op == "tolist" || ((shares || op == "print") && marks->source.is_computed);
  const bool is_result =
      kind == SinkKind::kLoss ? tensor.elements() == 1 : kind == SinkKind::kEscape && is_read;
  if (is_result && marked_part(tensor, *marks))
    report(marks->source_when_read(now.site), kind, tensor, now, ledger);
  if (shares) forget(tensor.storage);
}

}  // namespace whynan
