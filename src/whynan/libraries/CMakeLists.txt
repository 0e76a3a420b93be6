whynan_layer(libraries
  SOURCES entries.cc launches.cc libraries.cc
  TESTS libraries_test.cc
  USES whynan_base PkgConfig::WHYNAN_RE2)
target_include_directories(whynan_libraries SYSTEM PRIVATE ${TOML_INCLUDE_DIR})
target_compile_options(whynan_libraries PRIVATE ${WHYNAN_QUICK_TO_COMPILE})  # toml++ takes long to optimise

# libraries.toml becomes a string literal.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS libraries.toml)
file(READ libraries.toml known_libraries)
file(CONFIGURE OUTPUT libraries.toml.inc CONTENT "R\"toml(@known_libraries@)toml\"\n" @ONLY)
target_include_directories(whynan_libraries PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
