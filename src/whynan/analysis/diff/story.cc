#include "whynan/analysis/diff/story.h"

#include <fmt/core.h>

#include "whynan/blame/phrases.h"

namespace whynan::diff {
namespace {

using fmt::format;

constexpr std::string_view kRecordMore = "record both runs with --level full, which hashes every output";
constexpr std::string_view kSameData = "give both runs the same data and weights, in the same order";

std::string source_of(const RanOp& op) {
  const Frame* own = op.spot->stack.user_frame();
  return own != nullptr && !own->source.empty() ? format("`{}`", own->source) : named(op);
}

std::string evidence(const Parting& parting) {
  const Distance& distance = parting.distance;
  if (distance.kind == Distance::kReordered) {
    return format("both have {}, but the hashes differ: the elements are in another order",
                  describe(parting.values[1]));
  }
  std::string both = format("A has {}; B has {}", describe(parting.values[0]), describe(parting.values[1]));
  if (distance.kind != Distance::kApart) return both;
  return format("{} (relative difference {:.2g}, tolerance {:.2g})", both, distance.relative,
                parting.tolerance);
}

class Story {
 public:
  explicit Story(const Parting& parting) : parting_(parting), a_(parting.ops[0]), b_(parting.ops[1]) {}

  Finding tell() {
    const bool is_edited = diff::is_edited(*a_.spot, *b_.spot);
    const Lead* change = latest_change();
    if (change != nullptr && change->kind == Lead::kAlone && (!is_edited || is_just_before(*change))) {
      tell_alone(*change);
    } else if (is_edited) {
      tell_edit(a_, b_);
    } else if (change != nullptr) {
      tell_change(*change);
    } else if (b_.spot->is_random) {
      blame(b_, "different-random-draw", "a random draw differs",
            format("{} drew other numbers", b_.spot->op()),
            "seed both runs alike, and see that they draw in the same order");
    } else if (b_.spot->stack.frames.empty() && b_.spot->stack.name.empty()) {
      blame(b_, "different-result", format("{} gives another result", b_.spot->site.op),
            "nothing that was measured differs before it, and it has no line",
            "compare what each run does in this call");
    } else if (const LeadPtr& lead = parting_.leads[1]; lead && parting_.is_direct && !parting_.is_rewired) {
      tell_unmeasured(*lead);
    } else if (parting_.is_input) {
      tell_unmeasured({});
    } else {
      tell_result();
    }
    return std::move(finding_);
  }

 private:
  [[nodiscard]] const Lead* latest_change() const {
    const Lead* latest = nullptr;
    const auto rank = [&](const Lead& lead) {
      return std::tuple(std::min(lead.kind, Lead::kEdited),
                        lead.op.position - parting_.ops[lead.side].position);
    };
    for (const LeadPtr& lead : parting_.leads) {
      if (lead && lead->kind == Lead::kAlone && is_just_before(*lead) && lead->side == 1) return lead.get();
      if (lead && lead->is_change() && (latest == nullptr || rank(*lead) >= rank(*latest)))
        latest = lead.get();
    }
    return latest;
  }

  // On the line of the op that showed it, which is then edited only by that addition.
  [[nodiscard]] bool is_just_before(const Lead& lead) const {
    return share_user_line(*lead.op.spot, *parting_.ops[lead.side].spot) &&
           a_.spot->site.op == b_.spot->site.op;
  }

  void blame(const RanOp& op, std::string_view cause, std::string_view what, const std::string& why,
             std::string_view fix) {
    finding_ = finding_at(op);
    finding_.cause = cause;
    finding_.harm =
        format("the runs part{}: {}", op.event.step > 0 ? format(" at step {}", *op.event.step) : "", what);
    const bool is_there = &op == &b_ && !parting_.is_input;
    const std::string where =
        is_there ? "" : format("{} {}, ", parting_.is_input ? "going into" : "after", named(b_));
    finding_.explanation = format("{}: {}{}", why, where, evidence(parting_));
    finding_.fix = fix;
    for (const RanOp* stop : {&op, &b_}) {
      const Frame* own = stop->spot->stack.user_frame();
      if (&op != &b_)
        finding_.path.push_back({stop->spot->site.op, own ? own->file : "", own ? own->line : 0});
    }
  }

  void tell_edit(const RanOp& a, const RanOp& b) {
    const std::string& was = a.spot->site.op;
    const std::string& is = b.spot->site.op;
    const std::string why =
        source_of(a) == source_of(b)
            ? format("A runs {} here, and B runs {}", was, is)
            : format("A runs {} ({}), and B runs {}", source_of(a), place(a.spot->stack), source_of(b));
    blame(b, "changed-op", was == is ? "a line was changed" : format("{} became {}", was, is), why,
          "make the two lines the same, unless the change is meant");
  }

  void tell_alone(const Lead& lead) {
    const char run = lead.side == 0 ? 'A' : 'B';
    if (lead.op.spot->traits.is(op_flag::kCasts) && parting_.distance.kind == Distance::kNonFinite) {
      return blame(lead.op, "non-finite-in-one", format("a cast overflows in {}", run),
                   format("only {} narrows this value", run), "whynan explain on that run says more");
    }
    const LeadPtr& other = parting_.leads[1 - lead.side];
    if (other && other->kind == Lead::kAlone && other->op.spot->stack.name == lead.op.spot->stack.name)
      return tell_edit(parting_.leads[0]->op, parting_.leads[1]->op);
    const std::string& op = lead.op.spot->op();
    blame(lead.op, lead.side == 0 ? "removed-op" : "inserted-op", format("only {} runs {}", run, op),
          format("this {} runs in {} alone", op, run),
          "run it in both or in neither, unless the change is meant");
  }

  void tell_change(const Lead& lead) {
    if (lead.kind == Lead::kEdited) {
      const LeadPtr& other = parting_.leads[1 - lead.side];
      const RanOp& counterpart = other && other->kind == Lead::kEdited ? other->op : lead.op;
      lead.side == 0 ? tell_edit(lead.op, counterpart) : tell_edit(counterpart, lead.op);
    } else if (lead.kind == Lead::kReordered) {
      blame(lead.op, "different-order", "the same values come in another order",
            "its outputs have equal statistics and different hashes",
            "look for a transposed or permuted input");
    } else {
      blame(lead.op, "rounding-decides", "a choice was made from values that rounding had moved",
            "this op chooses from values that differ only by rounding, and may have chosen otherwise",
            "compare the runs on fixed choices, such as given tokens");
      finding_.severity = Severity::kWarning;
    }
    finding_.inferred = true;
  }

  void tell_unmeasured(const Lead& lead) {
    const Spot* origin = lead.op.spot;
    const LeadPtr& other = parting_.leads[0];
    const std::string from =
        origin == nullptr || origin->stack.frames.empty() ? "" : " at " + place(origin->stack);
    if (origin != nullptr && other && other->op.spot != nullptr && other->kind == lead.kind &&
        !origin->loads() && other->op.spot->line != origin->line)
      return tell_edit(other->op, lead.op);
    if (lead.kind == Lead::kReceived) {
      blame(b_, kReceivedCause, "what another rank sent differs", "its input came from other ranks" + from,
            "compare the traces of all the ranks");
    } else if (lead.kind == Lead::kDraw) {
      blame(b_, "different-random-draw", "a random draw seems to differ",
            format("it reads what {} drew{}, which summaries cannot tell apart", origin->op(), from),
            format("seed both runs alike; to be sure, {}", kRecordMore));
    } else if (origin != nullptr && origin->loads()) {
      blame(b_, "different-weights",
            parting_.is_input ? "a loaded weight differs" : "a weight or an argument differs",
            parting_.is_input
                ? "a tensor loaded" + from + " differs"
                : "its measured inputs agree, so a tensor loaded" + from + " differs, or an argument does",
            "compare the weight files with whynan diff");
    } else if (parting_.is_input && origin != nullptr && lead.kind == Lead::kOutside) {
      blame(lead.op, "different-data", "the data differs", "it came from outside the runtime", kSameData);
      finding_.phase = Phase::kInput;
    } else {
      const char* what = lead.kind == Lead::kIntegers ? "integers made" : "data or a weight that came in";
      blame(b_, "different-data", format("{} gets other data, or another argument", b_.spot->site.op),
            format("it is the first to show {}{}, which the traces do not describe", what, from),
            format("{}; then check this op's arguments", kSameData));
    }
    finding_.inferred = !parting_.is_input;
  }

  void tell_result() {
    const std::string& op = b_.spot->site.op;
    if (parting_.distance.kind == Distance::kNonFinite) {
      return blame(b_, "non-finite-in-one", format("{} is not finite in the same way", op),
                   "its inputs agree", "whynan explain on each run says why");
    }
    const char* why = parting_.is_rewired
                          ? "it reads another tensor in each run"
                          : "its inputs agree, so a number or an option that it is given differs, "
                            "or the view of an input that it takes";
    const bool has_doubt = parting_.leads[1] && !parting_.distance.has_hashes;
    blame(b_, "different-result", format("{} gives another result", op), why,
          has_doubt ? format("check this op's arguments; to rule out the data, {}", kRecordMore)
                    : "check this op's arguments in both runs");
  }

  const Parting& parting_;
  const RanOp& a_;
  const RanOp& b_;
  Finding finding_;
};

}  // namespace

std::string named(const RanOp& op) {
  const Spot& spot = *op.spot;
  const bool has_module = !spot.stack.name.empty() && !spot.stack.frames.empty();
  return format("{}{} at {}{}", spot.site.phase == Phase::kBackward ? "backward of " : "", spot.site.op,
                place(spot.stack), has_module ? " in " + spot.stack.name : "");
}

Finding finding_at(const RanOp& op) {
  return {
      .op = op.spot->site.op, .phase = op.spot->site.phase, .step = op.event.step, .stack = op.spot->stack};
}

Finding tell(const Parting& parting) { return Story(parting).tell(); }

}  // namespace whynan::diff
