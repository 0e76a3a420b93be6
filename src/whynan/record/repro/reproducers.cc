#include "whynan/record/repro/reproducers.h"

#include <bit>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/blame/policy.h"
#include "whynan/lineage/unwritten_memory.h"
#include "whynan/record/recorder.h"
#include "whynan/record/repro/forward_memory.h"
#include "whynan/record/repro/repro_cache.h"
#include "whynan/record/repro/repro_script.h"
#include "whynan/trace/sinks.h"

namespace whynan {
namespace {

constexpr int kMaxReproducers = 32;  // in a trace
constexpr size_t kMaxForOneVerdict = 10;

// The births at one site that did its worst harm. A finding tells of the first.
struct BlamedSite {
  Severity severity = Severity::kNone;
  std::vector<const Birth*> births;
};

// Faults first, each in the order of its harm.
std::vector<BlamedSite> blamed_sites(const Journal& journal, uint64_t since, bool live) {
  const Policy policy(journal, live);
  std::vector<BlamedSite> sites;
  std::map<uint32_t, size_t> places;
  uint64_t ruin = UINT64_MAX;
  for (const Sink& sink : journal.sinks) {
    const auto found = journal.births.find(sink.birth);
    if (found == journal.births.end() || sink.sequence < since || found->second.sequence > ruin) continue;
    const Birth& birth = found->second;
    const Severity severity = policy.judge(sink, birth).severity;
    // A live warning may yet come to nothing, and a received value is the business of the rank that sent it.
    if (severity < (live ? Severity::kFault : Severity::kWarning)) continue;
    if (is_finite_garbage(birth)) continue;  // no script could give it again
    if (sink.kind == SinkKind::kWeight) ruin = std::min(ruin, sink.sequence);
    if (birth.kind == BirthKind::kReceived) continue;
    const size_t place = places.try_emplace(birth.site, sites.size()).first->second;
    BlamedSite& site = place < sites.size() ? sites[place] : sites.emplace_back();
    if (severity > site.severity) site = {severity};
    if (severity == site.severity) site.births.push_back(&birth);
  }
  std::stable_partition(sites.begin(), sites.end(),
                        [](const BlamedSite& site) { return site.severity == Severity::kFault; });
  sites.resize(std::min(sites.size(), kMaxForOneVerdict));
  return sites;
}

// The processes of a run share the numbers. Empty if none is left.
std::string claim_repro_folder(const std::filesystem::path& trace) {
  std::error_code error;
  for (int number = 1; number <= kMaxReproducers && !error; ++number) {
    std::string name = "repro-" + std::to_string(number);
    if (claim_folder(trace / name, error)) return name;
  }
  return "";
}

}  // namespace

class Reproducers::State {
 public:
  State(const SiteTable& sites, const RecordingOptions& options)
      : sites(sites), options(options), forward_(sites) {}

  void begin(const CapturedOp& op, const OpCall& call) {
    raw_ = &op.raw;
    call_ = &call;
    if (op.place == nullptr) forward_.see(op.raw, call);
    if (std::exchange(step_, call.moment.step) != call.moment.step) cache_.age(step_);
  }
  void end() { call_ = nullptr; }

  void note_birth(const Birth& birth) {
    const bool is_mask = birth.kind == BirthKind::kLiteral && !std::isnan(birth.value);
    if (call_ == nullptr || is_mask || birth.kind == BirthKind::kReceived || sites.hints(birth.site).silenced)
      return;
    std::optional<ReproCase> repro_case =
        take_repro_case(birth, *raw_, *call_, cache_.wanted_bytes(birth.site));
    if (!repro_case) return;
    if (repro_case->source == ReproCase::Source::kOp && !sites.site(birth.site).inner_op.empty())
      repro_case->forward = forward_.call_of(raw_->running_node);
    forward_.find_rows(*call_, *repro_case);
    cache_.add(std::move(*repro_case));
  }

  // A fault gets its reproducer at once, since the process may not live to the end.
  void note_sink(const Birth& birth, const Sink& sink, JournalWriter& journal_writer) {
    if (!may_be_harm(sink)) return;
    if (ReproCase* repro_case = cache_.suspect(birth)) {
      repro_case->batch = forward_.batch_of(birth.step.value_or(0));
      forward_.find_rows_in_batch(sink.step.value_or(0), *repro_case);
    }
    // Judging takes the whole journal, so a sink that keeps coming is judged ever more rarely. A loss
    // scaler's overflows count as one, wherever they are born.
    const bool is_scalers = has_scaler_ && birth.kind == BirthKind::kOverflow;
    const uint64_t count = ++sink_counts_[{is_scalers ? 0 : birth.site, sink.kind}];
    if (!std::has_single_bit(count) || served_sites_.contains(birth.site)) return;
    Journal journal = journal_writer.journal();
    has_scaler_ = !journal.loss_scales.empty();
    journal.add(birth);
    journal.add(sink);
    add_site(journal, birth.site);
    add_site(journal, sink.site);
    for (const Evidence& operand : birth.operands) add_site(journal, operand.producer);
    write_due(journal, 0, true, journal_writer);
  }

  void settle(JournalWriter& journal_writer, uint64_t since) {
    if (cache_.has_suspects()) write_due(journal_writer.journal(), since, false, journal_writer);
  }

  const SiteTable& sites;
  const RecordingOptions& options;

 private:
  void add_site(Journal& journal, uint32_t id) const {
    if (id == 0) return;
    journal.add(sites.stack(sites.site(id).stack));
    journal.add(sites.site(id));
  }

  void write_due(const Journal& journal, uint64_t since, bool live, JournalWriter& journal_writer) {
    for (const BlamedSite& blamed : blamed_sites(journal, since, live)) {
      const Birth& first = *blamed.births[0];
      if (journal.reproducers.contains(first.id)) continue;
      served_sites_.insert(first.site);
      const Site site = sites.site(first.site);
      const Stack stack = sites.stack(site.stack);
      // If its own inputs are gone, those of a later birth there that did the same harm will do.
      const auto kept = std::find_if(blamed.births.begin(), blamed.births.end(),
                                     [&](const Birth* birth) { return cache_.find(*birth) != nullptr; });
      if (kept == blamed.births.end() && stack.runtime != Runtime::kTorch) continue;
      const ReproCase from_record =
          repro_case_from_record(first, site.inner_op.empty() ? site.op : site.inner_op);
      const std::string folder = claim_repro_folder(options.folder);
      if (folder.empty()) return;
      try {
        write_reproducer(options.folder / folder,
                         kept != blamed.births.end() ? *cache_.find(**kept) : from_record, site, stack);
        journal_writer.add_reproducer({first.id, folder});
      } catch (const Error&) {
        // The disk is full, and the journal needs it more.
        std::error_code ignored;
        std::filesystem::remove_all(options.folder / folder, ignored);
      }
    }
  }

  const WhynanCall* raw_ = nullptr;
  const OpCall* call_ = nullptr;  // that lineage is following
  int64_t step_ = 0;
  bool has_scaler_ = false;
  ForwardMemory forward_;
  ReproCache cache_;
  std::map<std::pair<uint32_t, SinkKind>, uint64_t> sink_counts_;
  std::set<uint32_t> served_sites_;
};

Reproducers::Reproducers(const SiteTable& sites, const RecordingOptions& options)
    : state_(std::make_unique<State>(sites, options)) {}
Reproducers::~Reproducers() = default;

void Reproducers::forget() { state_ = std::make_unique<State>(state_->sites, state_->options); }
void Reproducers::begin(const CapturedOp& op, const OpCall& call) { state_->begin(op, call); }
void Reproducers::end() { state_->end(); }
void Reproducers::note_birth(const Birth& birth) { state_->note_birth(birth); }
void Reproducers::note_sink(const Birth& birth, const Sink& sink, JournalWriter& journal_writer) {
  state_->note_sink(birth, sink, journal_writer);
}
void Reproducers::settle(JournalWriter& journal_writer, uint64_t since) {
  state_->settle(journal_writer, since);
}

}  // namespace whynan
