#pragma once

#include <cmath>

#include "whynan/blame/policy.h"

namespace whynan {

// A birth that did harm, with all that is known of it.
struct Case {
  const Journal& journal;
  const Birth& birth;
  const Sink& sink;  // the first one that it harmed
  Reason reason = Reason::kNone;
  std::optional<Growth> growth;

  [[nodiscard]] const Site& site() const { return journal.site(birth.site); }
  [[nodiscard]] const Stack& stack() const { return journal.stack_of(birth.site); }
  [[nodiscard]] bool op_is(std::initializer_list<std::string_view> names) const;
  [[nodiscard]] std::optional<double> operand(size_t index) const;
  // The op that last wrote that operand; empty if there is none.
  [[nodiscard]] std::string_view producer(size_t index) const;
  [[nodiscard]] bool is_nan() const { return std::isnan(birth.value) && birth.detail != BirthDetail::kFlag; }
  // "NaN" or "-inf", say.
  [[nodiscard]] std::string value() const;
  // How the runtime spells `x` raised to at least `least`.
  [[nodiscard]] std::string at_least(std::string_view x, std::string_view least) const;
  // A small number, and a distance from 1, that the birth's type does not round to 0.
  [[nodiscard]] std::string_view tiny() const;
  [[nodiscard]] std::string_view margin() const;
  // Then the birth's index and count are not the operand's.
  [[nodiscard]] bool has_broadcast_operand() const;
  // "squared[5]", or `otherwise` with the index where the source names no variable.
  [[nodiscard]] std::string element(std::string_view otherwise) const;
  // The variable's name, for use in a fix.
  [[nodiscard]] std::string variable(std::string_view otherwise = "input") const;
  // " (1 of 16 elements)"; empty for a single element.
  [[nodiscard]] std::string share() const;
};

}  // namespace whynan
