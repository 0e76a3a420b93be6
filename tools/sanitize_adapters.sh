#!/usr/bin/env bash
# Runs the bindings and adapters of build/asan inside the real frameworks. Part of `./dev sanitize`.
# usage: sanitize_adapters.sh CLANG [all] [PYTEST ARGUMENTS...]
set -euo pipefail
cd "$(dirname "$0")/.."
clang=$1 build=$PWD/build/asan
shift
if [ "${1:-}" = all ]; then
  export WHYNAN_ALL_PROGRAMS=1
  shift
fi

# A copy of the package, with the sanitized module in place of the usual one.
rm -rf "$build/package"
mkdir "$build/package"
cp -r python/whynan "$build/package"
cp "$build"/python/_core.*.so "$build/package/whynan"
export PYTHONPATH=$build/package WHYNAN_CACHE=$build/cache

# PyTorch's adapter is compiled on first use. The optimiser would only take time, and hide faults.
export CXX="env -u LD_PRELOAD CCC_OVERRIDE_OPTIONS=O0 $clang -fsanitize=address,undefined -fno-sanitize-recover=all
  -D_GLIBCXX_ASSERTIONS -gline-tables-only -fuse-ld=lld -fclang-abi-compat=17"

# Python and the frameworks keep memory to the end, and are not ours to fix. Python's own pools would hide faults.
export ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:malloc_context_size=8
export UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc
LD_PRELOAD=$("$clang" -print-file-name="libclang_rt.asan-$(uname -m).so") \
  .venv/bin/python -m pytest tests/under_sanitizers.py tests/host/test_no_crash.py "$@"
