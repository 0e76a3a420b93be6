#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// The few structs of XLA's foreign function interface that a handler reads. Their layout is stable within a
// major version, so the build needs no jaxlib.
namespace whynan::xla::ffi {

inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 1;
inline constexpr int kMetadataExtension = 1;

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

struct Version {
  size_t struct_size;
  Extension* extensions;
  int major;
  int minor;
};

struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};

struct MetadataQuery {
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  size_t struct_size;
  Extension* extensions;
  int dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};

// Of one element of a Buffer, or 0 where that is not a whole number. The types are XLA's PrimitiveType.
constexpr int element_bytes(int dtype) {
  constexpr std::array kBytes = {0, 1,  1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 8, 2,
                                 0, 16, 1, 1, 0, 0, 1, 1, 1, 0, 0, 1, 1, 0, 0, 0, 1};
  return dtype >= 0 && dtype < std::ssize(kBytes) ? kBytes[dtype] : 0;
}

struct Buffers {
  size_t struct_size;
  Extension* extensions;
  int64_t size;
  int* types;
  Buffer** items;
};

struct Scalar {
  int dtype;
  void* value;
};

struct Attributes {
  size_t struct_size;
  Extension* extensions;
  int64_t size;
  int* types;
  void** names;
  void** items;
};

struct CallFrame {
  size_t struct_size;
  Extension* extensions;
  const void* api;
  void* context;
  int stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace whynan::xla::ffi
