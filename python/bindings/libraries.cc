#include "whynan/libraries/libraries.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cctype>

#include "bindings.h"
#include "whynan/libraries/launches.h"
#include "whynan/trace/descendants.h"

namespace whynan::python {

void bind_libraries(nanobind::module_& module) {
  nanobind::enum_<LibraryRole> roles(module, "LibraryRole");
  for (size_t index = 0; index < kLibraryRoleNames.size(); ++index) {
    std::string name(kLibraryRoleNames[index]);
    std::ranges::transform(name, name.begin(),
                           [](char letter) { return letter == '-' ? '_' : std::toupper(letter); });
    roles.value(name.c_str(), static_cast<LibraryRole>(index));
  }
  nanobind::class_<Libraries>(module, "Libraries")
      .def("locate", &Libraries::locate)
      .def("add_installation", &Libraries::add_installation)
      .def("is_library", &Libraries::is_library)
      .def("has_role", &Libraries::has_role)
      .def("gap_in_command",
           [](const Libraries& libraries, const std::vector<std::string>& words, const std::string& folder) {
             return gap_in_command(libraries, words, folder);
           });
  // These keep the GIL, so that Python cannot fork while they hold a lock.
  nanobind::class_<Descendants>(module, "Descendants")
      .def(nanobind::init<std::string>())
      .def_prop_ro("file", [](const Descendants& descendants) { return descendants.file().string(); })
      .def_prop_ro("is_empty", &Descendants::empty)
      .def_prop_ro(
          "period",
          [](const Descendants&) { return std::chrono::duration<double>(Descendants::kLookPeriod).count(); })
      .def("look", &Descendants::look)
      .def("take_unwatched",
           [](Descendants& descendants) {
             nanobind::list gaps;
             for (const std::string& gap : descendants.take_unwatched())
               gaps.append(nanobind::bytes(gap.data(), gap.size()));
             return gaps;
           })
      .def_static("excuse", [](const std::string& file, pid_t pid) { Descendants::excuse(file, pid); });
  module.attr("libraries") = nanobind::cast(&Libraries::instance(), nanobind::rv_policy::reference);
}

}  // namespace whynan::python
