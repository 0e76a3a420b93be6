# Every C++ library comes from the system.

function(whynan_require found name package)
  if(NOT ${found})
    message(FATAL_ERROR "whynan needs ${name}. On Debian or Ubuntu, this installs all that it needs:\n"
      "  sudo apt-get install pkg-config libhwy-dev libfmt-dev libisal-dev libprotozero-dev "
      "libre2-dev libzip-dev libxxhash-dev libcli11-dev nlohmann-json3-dev libtomlplusplus-dev\n"
      "(${name} is in ${package}.)")
  endif()
endfunction()

find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)
whynan_require(PKG_CONFIG_FOUND pkg-config pkg-config)
pkg_check_modules(WHYNAN_HWY QUIET IMPORTED_TARGET libhwy>=1.0.3)
whynan_require(WHYNAN_HWY_FOUND Highway libhwy-dev)
pkg_check_modules(WHYNAN_ISAL QUIET IMPORTED_TARGET libisal)
whynan_require(WHYNAN_ISAL_FOUND ISA-L libisal-dev)
pkg_check_modules(WHYNAN_RE2 QUIET IMPORTED_TARGET re2)
whynan_require(WHYNAN_RE2_FOUND RE2 libre2-dev)
pkg_check_modules(WHYNAN_ZIP QUIET IMPORTED_TARGET libzip)
whynan_require(WHYNAN_ZIP_FOUND libzip libzip-dev)
find_package(fmt QUIET)
whynan_require(fmt_FOUND fmt libfmt-dev)
find_package(CLI11 QUIET)
whynan_require(CLI11_FOUND CLI11 libcli11-dev)
find_package(nlohmann_json QUIET)
whynan_require(nlohmann_json_FOUND nlohmann/json nlohmann-json3-dev)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp)
whynan_require(PROTOZERO_INCLUDE_DIR protozero libprotozero-dev)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
whynan_require(XXHASH_INCLUDE_DIR xxHash libxxhash-dev)
find_path(TOML_INCLUDE_DIR toml++/toml.h)
whynan_require(TOML_INCLUDE_DIR toml++ libtomlplusplus-dev)

if(WHYNAN_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
endif()
