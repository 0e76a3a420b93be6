// ASan sees no read past the end of a mapped file, so the linker puts these around mmap and munmap.

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

size_t rest_of_page(size_t size) { return -size % static_cast<size_t>(getpagesize()); }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

decltype(mmap) __real_mmap;
decltype(munmap) __real_munmap;

void* __wrap_mmap(void* wanted, size_t size, int protection, int flags, int descriptor, off_t offset) {
  void* start = __real_mmap(wanted, size, protection, flags, descriptor, offset);
  if (start != MAP_FAILED) __asan_poison_memory_region(static_cast<char*>(start) + size, rest_of_page(size));
  return start;
}

int __wrap_munmap(void* start, size_t size) {
  __asan_unpoison_memory_region(static_cast<char*>(start) + size, rest_of_page(size));
  return __real_munmap(start, size);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)
