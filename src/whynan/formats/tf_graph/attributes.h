#pragma once

#include "whynan/formats/model/fields.h"

// The attributes of a NodeDef or a FunctionDef, which both have them as field 5.
namespace whynan::tf {

inline constexpr uint32_t kAttributeField = 5;

// Calls visit(name, AttrValue).
template <class Visit>
void for_each_attribute(std::string_view owner, Visit&& visit) {
  wire::for_each(owner, kAttributeField, [&](std::string_view entry) {
    visit(wire::payload_of(entry, 1), wire::payload_of(entry, 2));
  });
}

inline std::optional<std::string_view> attribute_of(std::string_view owner, std::string_view wanted) {
  std::optional<std::string_view> found;
  for_each_attribute(owner, [&](std::string_view name, std::string_view value) {
    if (name == wanted) found = value;
  });
  return found;
}

}  // namespace whynan::tf
