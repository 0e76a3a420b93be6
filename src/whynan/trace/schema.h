#pragma once

#include <tuple>

#include "whynan/trace/records.h"

// The field number of every stored member. A number is never reused. trace.proto must say the same.
namespace whynan::schema {

inline constexpr uint32_t kVersionField = 1;
inline constexpr uint32_t kProcessField = 2;
inline constexpr uint32_t kFirstRecordField = 3;

// Health as it is stored: a checked tensor needs only the first four.
struct StoredHealth {
  uint32_t known = 0;
  uint32_t flags = 0;
  int64_t count = 0;
  double largest = 0;
  int64_t nan = 0, neg_inf = 0, pos_inf = 0, negative = 0, zero = 0, positive = 0, subnormal = 0;
  double min = 0, max = 0, mean = 0, deviation = 0;
};

// Each list is in the order of its field numbers, from 1: add at the end.
template <class T>
inline constexpr auto kMembers = nullptr;

#define WHYNAN_MEMBERS(Type, ...)             \
  template <>                                 \
  inline constexpr auto kMembers<Type> = [] { \
    using T = Type; /* NOLINT */              \
    return std::tuple{__VA_ARGS__};           \
  }()

WHYNAN_MEMBERS(StoredHealth, &T::known, &T::flags, &T::count, &T::largest, &T::nan, &T::neg_inf, &T::pos_inf,
               &T::negative, &T::zero, &T::positive, &T::subnormal, &T::min, &T::max, &T::mean,
               &T::deviation);
WHYNAN_MEMBERS(Run, &T::command, &T::exit_status, &T::signal);
WHYNAN_MEMBERS(Process, &T::pid, &T::rank, &T::level, &T::forked, &T::ranks);
WHYNAN_MEMBERS(Exchange, &T::channel, &T::turn);
WHYNAN_MEMBERS(Frame, &T::file, &T::line, &T::function, &T::source, &T::library);
WHYNAN_MEMBERS(SourceFacts, &T::writes_infinity, &T::writes_nan, &T::is_dropped, &T::is_tested, &T::is_used,
               &T::is_loop_test, &T::is_retried);
WHYNAN_MEMBERS(Stack, &T::id, &T::frames, &T::name, &T::role, &T::following, &T::runtime, &T::source);
WHYNAN_MEMBERS(Site, &T::id, &T::stack, &T::op, &T::phase, &T::inner_op);
WHYNAN_MEMBERS(ValueId, &T::storage, &T::version);
WHYNAN_MEMBERS(Histogram, &T::buckets, &T::counts, &T::min, &T::max, &T::sum, &T::squares, &T::left_out);
WHYNAN_MEMBERS(Output, &T::value, &T::dtype, &T::shape, &T::health, &T::hash, &T::histogram, &T::flagged);
WHYNAN_MEMBERS(Event, &T::sequence, &T::site, &T::step, &T::inputs, &T::outputs);
WHYNAN_MEMBERS(Evidence, &T::value, &T::dtype, &T::health, &T::producer);
WHYNAN_MEMBERS(Birth, &T::id, &T::sequence, &T::site, &T::step, &T::kind, &T::value, &T::dtype, &T::shape,
               &T::index, &T::count, &T::operands, &T::true_value, &T::inferred, &T::masks, &T::detail,
               &T::iteration, &T::received, &T::file, &T::key);
WHYNAN_MEMBERS(Hop, &T::site, &T::value, &T::operands);
WHYNAN_MEMBERS(Sink, &T::birth, &T::sequence, &T::site, &T::step, &T::kind, &T::value, &T::path, &T::elements,
               &T::name, &T::tensors_hit, &T::tensors, &T::through_derivative, &T::spread, &T::tested,
               &T::differentiable, &T::true_value, &T::time, &T::entered_layers, &T::inferred, &T::exchanges,
               &T::sent, &T::intent, &T::bad_elements, &T::recurs);
WHYNAN_MEMBERS(LossScale, &T::step, &T::scale, &T::skipped);
WHYNAN_MEMBERS(Gap, &T::what, &T::count, &T::whole);
WHYNAN_MEMBERS(BirthCount, &T::site, &T::count);
WHYNAN_MEMBERS(Progress, &T::ops, &T::steps, &T::trains, &T::finished, &T::lost_events, &T::gaps, &T::births,
               &T::terminated, &T::thinned_events, &T::has_optimizer, &T::last_finite_loss, &T::raised,
               &T::shadowed_ops);
WHYNAN_MEMBERS(Alert, &T::kind, &T::sequence, &T::site, &T::step, &T::first_step, &T::from, &T::to, &T::dtype,
               &T::limit_site, &T::limit_step);
WHYNAN_MEMBERS(Reproducer, &T::birth, &T::folder);
WHYNAN_MEMBERS(Rounding, &T::sequence, &T::step, &T::site, &T::kind, &T::dtype, &T::magnitude, &T::amplifier,
               &T::sink, &T::sink_site, &T::error, &T::error_after, &T::other_sites);
WHYNAN_MEMBERS(SiteError, &T::site, &T::error);
WHYNAN_MEMBERS(RoundingProfile, &T::sink_site, &T::error, &T::as, &T::modules, &T::kept, &T::error_after);
WHYNAN_MEMBERS(StepSummary, &T::optimizer, &T::step, &T::steps, &T::loss, &T::highest_loss, &T::rate,
               &T::gradient_norm, &T::update_size);
WHYNAN_MEMBERS(ParameterSummary, &T::name, &T::dtype, &T::elements, &T::sampled_steps, &T::size,
               &T::gradient_size, &T::update_size, &T::moved_share, &T::lost_share, &T::largest_step,
               &T::is_replicated, &T::is_sharded, &T::is_set_by_hand);
WHYNAN_MEMBERS(ParameterTable, &T::optimizer, &T::parameters);
WHYNAN_MEMBERS(ParameterHashes, &T::optimizer, &T::step, &T::weights, &T::gradients);
WHYNAN_MEMBERS(Symptom, &T::kind, &T::optimizer, &T::is_withdrawn, &T::sequence, &T::step, &T::site,
               &T::reason, &T::name, &T::dtype, &T::affected, &T::parameters, &T::usual, &T::found, &T::after,
               &T::rows, &T::dataset_indices, &T::gradient, &T::gradient_without_rows);
WHYNAN_MEMBERS(ChartStep, &T::step, &T::shown);

#undef WHYNAN_MEMBERS

}  // namespace whynan::schema
