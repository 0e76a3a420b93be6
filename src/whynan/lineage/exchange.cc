#include "whynan/lineage/exchange.h"

#include <set>

#include "whynan/lineage/intent.h"

namespace whynan {
namespace {

constexpr size_t kMaxSends = 4;
constexpr size_t kMaxReceipts = 1024;

// The receiver judges the value by its own use, for which these two count as computed.
Intent intent_for_receiver(const Origin& origin) {
  const Intent intent = intent_of(origin);
  return intent == Intent::kLoadedNan || intent == Intent::kComputedMask ? Intent::kComputed : intent;
}

void expect(const Operand& output, Receipt receipt) {
  Storage& storage = *output.storage;
  // A mask that is broadcast over itself, as a model's buffers are, stays a mask.
  for (const ValueClass kind : {kPosInf, kNegInf}) {
    const OriginPtr old = storage.taint ? storage.taint->origin_of(kind) : nullptr;
    if (old && old->is_deliberate_infinity() && !receipt.own[kind]) receipt.own[kind] = old;
  }
  receipt.begin = output.offset;
  receipt.end = output.offset + output.elements() * info(output.view.dtype).size;
  std::erase_if(storage.receipts,
                [&](const Receipt& old) { return old.begin < receipt.end && receipt.begin < old.end; });
  if (storage.receipts.size() == kMaxReceipts) storage.receipts.erase(storage.receipts.begin());
  if (output.covers_storage()) storage.taint.reset();
  if (storage.taint) storage.taint->note_finite_write();
  receipt.hides_origins = storage.taint != nullptr;
  storage.producer = receipt.moment.site;
  storage.scanned = false;
  storage.receipts.push_back(std::move(receipt));
}

}  // namespace

void note_exchange(OpCall& call, Ledger& ledger) {
  std::stable_sort(call.sources.begin(), call.sources.end(), [](const Source& a, const Source& b) {
    const Intent first = intent_for_receiver(*a.origin);
    const Intent second = intent_for_receiver(*b.origin);
    return first != second ? first < second : blamed_before(*a.origin, *b.origin);
  });
  Receipt receipt{*call.exchange, call.moment};
  std::set<std::pair<const LiveBirth*, ValueClass>> sent;
  for (const Source& source : call.sources) {
    const OriginPtr& origin = source.origin;
    const Intent intent = intent_for_receiver(*origin);
    const bool is_first_of_class =
        std::none_of(sent.begin(), sent.end(),
                     [kind = origin->value_class](const auto& one) { return one.second == kind; });
    if (!is_first_of_class && sent.size() >= kMaxSends) continue;
    if (!sent.emplace(origin->birth.get(), origin->value_class).second) continue;
    ledger.add_sink(origin->birth->record, sink_for(*origin, call.moment,
                                                    {.kind = SinkKind::kSent,
                                                     .elements = call.inputs[source.operand].elements(),
                                                     .sent = *call.exchange,
                                                     .intent = intent}));
    // A marker of ours must not hide another rank's fault.
    if (is_first_of_class && (intent == Intent::kComputed || intent == Intent::kMask))
      receipt.own[origin->value_class] = pass_through(origin, call.moment, origin->value_class, false);
  }
  for (const Operand& output : call.outputs) expect(output, receipt);
}

void note_delivery(const OpCall& call) {
  if (!call.op.is(op_flag::kCasts) || call.inputs.size() < 2) return;
  const Operand& target = call.inputs[0];
  const Operand& source = call.inputs[1];
  if (target.storage == nullptr || source.storage == nullptr || !target.written) return;
  const Receipt* receipt = receipt_for(target, 0);
  if (receipt == nullptr || source.storage->taint) return;
  // No op was seen to make that memory, so its record may be that of an earlier tensor at the same address.
  const bool is_part_of_sum = target.covers_storage() && source.storage_bytes > target.storage_bytes;
  if (source.storage->producer != 0 && !is_part_of_sum) return;
  source.storage->scanned = false;
  source.storage->receipts = {*receipt};
  source.storage->receipts[0].begin = 0;
  source.storage->receipts[0].end = source.storage_bytes;
}

void note_overwrite(const Operand& output) {
  const int64_t end = output.offset + output.elements() * info(output.view.dtype).size;
  for (Receipt& receipt : output.storage->receipts) {
    if (receipt.begin < end && output.offset < receipt.end) receipt.hides_origins = false;
  }
}

const Receipt* receipt_for(const Operand& tensor, size_t position) {
  const int64_t skipped = tensor.view.strides.empty() ? static_cast<int64_t>(position) : 0;
  const int64_t byte = tensor.offset + skipped * info(tensor.view.dtype).size;
  const std::vector<Receipt>& receipts = tensor.storage->receipts;
  const auto found = std::find_if(receipts.begin(), receipts.end(),
                                  [&](const Receipt& one) { return one.begin <= byte && byte < one.end; });
  return found != receipts.end() ? &*found : nullptr;
}

}  // namespace whynan
