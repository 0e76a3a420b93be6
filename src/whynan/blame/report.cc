#include "whynan/blame/report.h"

#include <array>

namespace whynan {
namespace {

// A newer trace may hold a number that has no name yet.
template <class Enum, class... Names>
std::string_view pick(Enum value, Names... names) {
  const std::array<std::string_view, sizeof...(Names)> all{names...};
  return static_cast<size_t>(value) < all.size() ? all[static_cast<size_t>(value)] : "unknown";
}

}  // namespace

std::string_view name_of(Subject subject) { return pick(subject, "run", "scan", "diff"); }
std::string_view name_of(Verdict verdict) {
  return pick(verdict, "healthy", "warning", "fault", "unchecked");
}
std::string_view name_of(Severity severity) { return pick(severity, "none", "warning", "fault"); }
std::string_view name_of(Phase phase) { return pick(phase, "forward", "backward", "optimizer", "input"); }
std::string_view name_of(BirthKind kind) {
  return pick(kind, "unknown", "literal", "external", "uninitialised", "overflow", "pole", "domain",
              "unrecorded", "received", "unchecked", "unrepeated", "refused");
}

}  // namespace whynan
