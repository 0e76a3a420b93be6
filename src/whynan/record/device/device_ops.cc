#include "whynan/record/device/device_ops.h"

#include <algorithm>

#include "whynan/lineage/operand_values.h"

namespace whynan {
namespace {

using device::Depth;
using Targets = std::vector<Backlog::Target>;

// More than the launches that CUDA lets the host run ahead by.
constexpr size_t kRingSize = 4096;

bool is_on_device(const Operand& operand) { return operand.storage != nullptr && operand.is_on_device(); }

const std::shared_ptr<Storage>& send_away(TrackedStorage& storage) {
  if (!storage.late) {
    if (storage.taint) storage.taint->keep_one_origin_per_class();
    storage.late = storage.former_late ? std::move(storage.former_late) : std::make_shared<Storage>();
    *storage.late = std::move(static_cast<Storage&>(storage));
  }
  storage.late->weight = storage.weight;
  return storage.late;
}

void note_ticket(std::span<const Operand> operands, uint64_t ticket) {
  for (const Operand& operand : operands) {
    if (operand.storage != nullptr) tracked(operand).ticket = ticket;
  }
}

bool can_be_witnessed(const OpCall& call, const Operand& operand) {
  return info(operand.view.dtype).kind != DTypeKind::kComplex && !operand.unread &&
         operand.view.device_index == call.outputs[0].view.device_index && !call.overwrites(operand);
}

// Its memory may be on its way still, so a copy to the host is taken to hold what it was copied from.
void infer_copy(OpCall& call) {
  const auto source = std::find_if(call.inputs.begin(), call.inputs.end(), [](const Operand& input) {
    return input.storage != nullptr && !input.unread;
  });
  if (source == call.inputs.end() || !is_inexact(call.outputs[0].view.dtype)) return;
  Operand& copy = call.outputs[0];
  copy.health = summary_of(*source);
  if (copy.view.dtype != source->view.dtype || copy.elements() != source->elements()) copy.health.known = 0;
}

}  // namespace

DeviceOps::DeviceOps(Lineage& lineage, std::function<JournalWriter&()> journal_writer,
                     device::Backend& backend, StreamOf stream_of)
    : lineage_(lineage),
      journal_writer_(std::move(journal_writer)),
      backlog_(backend, kRingSize, stream_of) {}

bool DeviceOps::is_capturing(std::span<const Operand> operands) const {
  const auto first = std::find_if(operands.begin(), operands.end(), is_on_device);
  return first != operands.end() && backlog_.is_capturing(first->view.device_index);
}

std::shared_ptr<PendingDeviceOp> DeviceOps::start(std::span<Operand> inputs, const Moment& now) {
  auto op = std::make_shared<PendingDeviceOp>();
  const auto is_read_now = [](const Operand& input) {
    return input.storage != nullptr && !input.is_on_device() && !input.written && !input.unread &&
           !tracked(input).late;
  };
  std::vector<std::shared_ptr<Storage>> storages;
  storages.reserve(inputs.size());
  for (const Operand& input : inputs) {
    if (input.storage != nullptr) op->ids.push_back(input.storage->id);
    storages.push_back(input.storage == nullptr ? nullptr
                       : is_read_now(input)     ? std::make_shared<Storage>(lineage_.snapshot(input, now))
                                                : send_away(tracked(input)));
  }
  op->inputs.assign(inputs, std::move(storages));
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!is_read_now(inputs[index])) continue;
    Operand& input = op->inputs[index];
    const auto has = [taint = input.storage->taint.get()](ValueClass kind) {
      return taint != nullptr && taint->origin_of(kind);
    };
    input.health = input.elements() == 1 ? summary_of(inputs[index])
                                         : Health{Health::kFlags, has(kNan), has(kPosInf), has(kNegInf)};
  }
  return op;
}

std::shared_ptr<PendingDeviceOp> DeviceOps::start_and_scan(std::span<Operand> inputs, const Moment& now,
                                                           bool even_if_told) {
  std::shared_ptr<PendingDeviceOp> op = start(inputs, now);
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Operand& input = inputs[index];
    if (!is_on_device(input) || !input.has_values()) continue;
    if (even_if_told || !tracked(input).outlook.tells_all_of(input))
      backlog_.probe(op, {{&op->inputs[index], input.view.data, Depth::kCheck}});
  }
  return op;
}

std::shared_ptr<PendingDeviceOp> DeviceOps::before(OpCall& call) {
  Lineage::settle_traits(call);
  std::shared_ptr<PendingDeviceOp> op = start(call.inputs, call.moment);
  Targets targets;
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const Operand& input = call.inputs[index];
    if (is_on_device(input) && call.overwrites(input) &&
        need_for(call, index, tracked(input).outlook) == Need::kAlways)
      targets.push_back({&op->inputs[index], input.view.data, Depth::kCheck});
  }
  backlog_.probe(op, std::move(targets));
  return op;
}

void DeviceOps::probe(OpCall& call, const std::shared_ptr<PendingDeviceOp>& op, Depth depth, bool all_types) {
  const bool writes_values = !Lineage::skips_check(call.op);
  Targets targets;
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    const Operand& output = call.outputs[index];
    const bool is_read = writes_values ? all_types || is_inexact(output.view.dtype)
                                       : Lineage::scans_on_arrival(call.op, output);
    if (is_read && output.is_on_device() && output.elements() > 0) {
      // Its zeros are counted, as each is an overflow.
      const bool is_inverse_norm = call.op.divides_by_norm && index > 0 && index + 1 == call.outputs.size();
      targets.push_back({&op->outputs[index], output.view.data, is_inverse_norm ? Depth::kSummary : depth});
    } else if (writes_values && (output.is_on_device() || !is_inexact(output.view.dtype))) {
      op->outputs[index].health = {.known = Health::kCount | Health::kFlags, .count = output.elements()};
    }
  }
  const bool has_witnesses = call.op.is(op_flag::kElementwise) && call.outputs.size() == 1 &&
                             targets.size() == 1 &&
                             info(call.outputs[0].view.dtype).kind == DTypeKind::kFloat;
  int witnessed = has_witnesses ? 1 : 0;
  for (size_t index = 0; index < call.inputs.size() && (writes_values || op->exchange); ++index) {
    const Operand& input = call.inputs[index];
    if (!is_on_device(input) || call.overwrites(input)) continue;
    Outlook& outlook = tracked(input).outlook;
    Need need = need_for(call, index, outlook);
    if (need == Need::kIfNonFinite && input.has_values() && !call.outputs.empty() &&
        (!call.outputs[0].is_on_device() || call.outputs[0].view.device_index != input.view.device_index))
      need = Need::kAlways;  // nothing on its own device would have it examined
    if (need == Need::kNever) continue;
    if (need == Need::kAlways) outlook.note_scan(input);
    const bool is_witnessed = has_witnesses && can_be_witnessed(call, input);
    targets.insert(
        is_witnessed ? targets.begin() + witnessed++ : targets.end(),
        {&op->inputs[index], input.view.data, need == Need::kAlways ? Depth::kCheck : Depth::kNone});
  }
  backlog_.probe(op, std::move(targets), witnessed <= device::kWitnessed ? witnessed : 0);
}

void DeviceOps::after(OpCall& call, std::shared_ptr<PendingDeviceOp> started, Depth depth, bool all_types,
                      bool has_event) {
  Lineage::settle_traits(call);
  std::shared_ptr<PendingDeviceOp> op = started ? std::move(started) : start(call.inputs, call.moment);
  std::vector<std::shared_ptr<Storage>> storages;
  for (const Operand& output : call.outputs) storages.push_back(send_away(tracked(output)));
  op->outputs.assign(call.outputs, std::move(storages));
  op->has_event = has_event;
  if (call.exchange != nullptr) op->exchange = *call.exchange;
  probe(call, op, depth, all_types);

  const bool writes_values = !Lineage::skips_check(call.op);
  for (const Operand& output : call.outputs) {
    if (writes_values || op->exchange) ++output.storage->id.version;
    if (op->exchange) tracked(output).outlook = {};
    if (writes_values) tracked(output).outlook.note_write(output);
    op->ids.push_back(output.storage->id);
  }
  const bool lands_on_host =
      call.op.is(op_flag::kCasts) && call.outputs.size() == 1 && !call.outputs[0].is_on_device();
  const uint64_t ticket = backlog_.then([this, op, traits = call.op, moment = call.moment, lands_on_host] {
    follow(*op, traits, moment, lands_on_host);
  });
  note_ticket(call.inputs, ticket);
  note_ticket(call.outputs, ticket);
}

void DeviceOps::follow(PendingDeviceOp& op, OpTraits traits, const Moment& moment, bool lands_on_host) {
  OpCall call{traits, moment, op.inputs.all(), op.outputs.all()};
  if (op.saw_device_fail && backlog_.is_device_lost()) {
    // Where the CPU throws, as on NaN in a probability, a GPU asserts and is lost to the program.
    OpCall failing = call;
    lineage_.failed(failing);
    lineage_.crashed(moment);
  }
  call.witnesses = op.witnesses;
  if (op.exchange) call.exchange = &*op.exchange;
  if (lands_on_host) infer_copy(call);
  std::optional<SavedInputs> saved;
  if (std::any_of(call.inputs.begin(), call.inputs.end(), [](const Operand& input) { return input.written; }))
    saved = lineage_.before(call);
  lineage_.after(call, saved ? &*saved : nullptr);
  if (!op.has_event) return;

  const size_t inputs = op.ids.size() - call.outputs.size();
  output_views_.clear();
  for (const Operand& output : call.outputs)
    output_views_.push_back(
        {op.ids[inputs + output_views_.size()], output.view.dtype, output.view.shape, &output.health});
  journal_writer_().add_event(
      {moment.sequence, moment.site, moment.step, std::span(op.ids).first(inputs), output_views_});
}

void DeviceOps::failed(OpCall& call) {
  Lineage::settle_traits(call);
  const auto fail = [this, op = start_and_scan(call.inputs, call.moment, false), traits = call.op,
                     moment = call.moment] {
    OpCall late{traits, moment, op->inputs.all()};
    lineage_.failed(late);
  };
  note_ticket(call.inputs, backlog_.then(fail));
}

std::shared_ptr<HeldTensors> DeviceOps::judge(HeldTensors tensors, const Moment& now,
                                              std::span<Operand> live) {
  auto held = std::make_shared<HeldTensors>(std::move(tensors));
  held->op = start_and_scan(live, now, false);
  backlog_.then([this, held, now] {
    if (held->kind == SinkKind::kBuffer) lineage_.note_buffers_judged();
    lineage_.judge(held->kind, now, held->op->inputs.all(), held->names);
    for (Operand& tensor : held->op->inputs.all()) tensor.health = {};  // it holds for this moment alone
  });
  return std::all_of(live.begin(), live.end(), std::mem_fn(&Operand::covers_storage)) ? held : nullptr;
}

void DeviceOps::judge_again(std::shared_ptr<HeldTensors> tensors, const Moment& now) {
  backlog_.then([this, held = std::move(tensors), now] {
    if (lineage_.suspects_state()) lineage_.judge(held->kind, now, held->op->inputs.all(), held->names);
  });
}

void DeviceOps::measure(std::span<Operand> tensors, std::function<void(std::span<const Operand>)> use) {
  const auto give = [op = start_and_scan(tensors, {}, true), use = std::move(use)] { use(op->inputs.all()); };
  note_ticket(tensors, backlog_.then(give));
}

}  // namespace whynan
