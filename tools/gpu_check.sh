#!/usr/bin/env bash
# usage: gpu_check.sh [STAGE...]
# Builds, tests and measures whynan on a GPU, with no network. Each stage's output is kept in build/gpu/logs.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
build=$PWD/build/gpu
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
skipped=77
# Seconds. On 16 cores the whole check ends within ten minutes even if a stage hangs.
slowdown=$(((jobs + 15) / jobs))
total_limit=$((560 * slowdown))
declare -A limits=([build]=240 [kernels]=60 [cases]=120 [bench]=120 [programs]=180 [jit]=75 [sanitizer]=75)
# The most telling come first, since the last may run out of time.
all_stages=(kernels cases bench programs jit sanitizer)

fail() {
  echo "gpu-check: $1" >&2
  exit 2
}

use_pack() {
  local pack=$build/pack archive=.gpu-pack/pack.tar.gz libraries
  rm -rf "$pack"
  mkdir -p "$pack"
  tar -C "$pack" --no-same-owner -xzf $archive || fail "$archive is damaged; run ./dev gpu-pack again"
  libraries=$(echo "$pack"/usr/lib/*-linux-*)
  export CMAKE_PREFIX_PATH=$pack/usr:$libraries/cmake
  export PKG_CONFIG=$pack/usr/bin/pkg-config PKG_CONFIG_LIBDIR=$libraries/pkgconfig
  export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  [ ! -x "$pack/usr/bin/ptxas" ] || ptxas=$pack/usr/bin/ptxas
  export PYTHONPATH=$pack/python${PYTHONPATH:+:$PYTHONPATH}
}

stage_build() {
  local launcher
  launcher=$(command -v ccache)
  cmake -S . -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DWHYNAN_TESTS=ON \
    -DWHYNAN_NVCC="$nvcc" -DWHYNAN_PTXAS="$ptxas" -DCMAKE_CXX_COMPILER_LAUNCHER="$launcher" \
    -DPython_EXECUTABLE="$(python3 -c 'import sys; print(sys.executable)')" || return
  cmake --build "$build" -j "$jobs" --target whynan_package health_test debug_ops_test record_test -- -k 0 |
    grep --line-buffered -vE '^\[[0-9]+/[0-9]+\] '
  [ "${PIPESTATUS[0]}" = 0 ] || return
  # A copy of the package, since python/ holds the parts that were built for .venv.
  rm -rf "$build/site"
  mkdir "$build/site"
  tar -C python --exclude=_native --exclude='*.so' --exclude=__pycache__ -cf - whynan | tar -C "$build/site" -xf -
  cmake --install "$build" --component python --prefix "$build/site" >/dev/null
}

stage_kernels() {
  ctest --test-dir "$build" -j 3 --output-on-failure --no-tests=error -R '^(health|debug_ops|record)$'
}

stage_sanitizer() {
  local program=$build/src/whynan/health/health_test log=$build/logs/memcheck.log
  command -v compute-sanitizer >/dev/null || return "$skipped"
  compute-sanitizer --error-exitcode 1 --print-limit 10 "$program" --gtest_filter='*Cuda*' --gtest_brief=1 2>&1 | tee "$log"
  local status=${PIPESTATUS[0]}
  # As under some sandboxes and virtual GPUs.
  grep -qiE '^=+ .*(device not supported|failed to initialize)' "$log" && return "$skipped"
  [ "$status" = 0 ] && grep -qE '^\[  PASSED  \] [1-9]' "$log"
}

gpu_tests() {
  # The machine's own plugins may not suit the packed pytest.
  COLUMNS=160 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 WHYNAN_ALL_PROGRAMS=1 \
    python3 -m pytest -p xdist.plugin -p no:cacheprovider -n $((jobs < 16 ? jobs : 16)) -q --tb=short -rfEs \
    --basetemp "$build/pytest" "$@"
}

stage_cases() {
  gpu_tests tests/runtimes/test_{gpu,gpu_tape,gpu_libraries,triton}.py -k 'not test_programs and not test_on_gpu'
}

stage_programs() {
  local tests=(tests/runtimes/test_gpu.py::test_programs)
  # Or its first process would take most of the GPU's memory.
  export XLA_PYTHON_CLIENT_PREALLOCATE=false
  python3 -c 'import jax, flax, optax; assert jax.default_backend() == "gpu"' 2>/dev/null &&
    tests+=(tests/runtimes/test_jax.py::test_programs)
  gpu_tests "${tests[@]}"
}

# With no machine code, as on a GPU that is newer than whynan. The driver compiles the PTX.
stage_jit() {
  [ -n "$ptxas" ] || return "$skipped"  # the other stages ran so
  cmake -B "$build" -DWHYNAN_PTXAS= . >/dev/null && cmake --build "$build" --target whynan_cuda || return
  "$build/src/whynan/health/health_test" --gtest_filter='*Cuda*' --gtest_brief=1
}

stage_bench() { python3 bench/gpu.py; }

rows=()
status=0
note() { rows+=("$(printf '%-10s %-10s %4d s' "$@")"); }

run_stage() {
  local start=$SECONDS limit=$((limits[$1] * slowdown)) result
  ((limit < total_limit - start)) || limit=$((total_limit - start))
  echo "== $1"
  # Interrupted, pytest still lists what has failed.
  timeout -s INT -k 5 $((limit > 0 ? limit : 1)) bash -c "stage_$1" </dev/null 2>&1 | tee "$build/logs/$1.log"
  case ${PIPESTATUS[0]} in
    0) result=passed ;;
    "$skipped") result=skipped ;;
    124 | 137) result="TIMED OUT" status=1 ;;
    *) result=FAILED status=1 ;;
  esac
  note "$1" "$result" $((SECONDS - start))
}

stages=("$@")
[ $# != 0 ] || stages=("${all_stages[@]}")
for stage in "${stages[@]}"; do
  [ -v "limits[$stage]" ] || fail "no stage is called '$stage'; there are build ${all_stages[*]}"
done
if [ "$*" != build ]; then
  python3 -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)' 2>/dev/null ||
    fail "this needs an NVIDIA GPU, and a python3 on PATH whose torch can use it"
fi
nvcc=$(command -v "${CUDACXX:-nvcc}" || command -v "$PWD/build/cuda/bin/nvcc") || fail "nvcc is not on PATH"
for tool in cmake ninja; do
  command -v "$tool" >/dev/null || fail "$tool is not on PATH"
done

rm -rf "$build/logs"
mkdir -p "$build/logs"
ptxas=
[ ! -d .gpu-pack ] || use_pack
export PYTHONPATH=$build/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 WHYNAN_NEED_GPU=1
# The driver then compiles the PTX only once, even with no home folder.
export CUDA_CACHE_PATH=$build/driver-cache
export build jobs skipped nvcc ptxas
export -f gpu_tests stage_build "${all_stages[@]/#/stage_}"

run_stage build
built=$status
if [ $built = 0 ] && [[ "${stages[*]}" =~ cases|programs|bench ]]; then
  # The adapter compiles while the C++ tests run. Its first user waits for it.
  python3 -c 'import whynan._torch.native as native; native._load()' >"$build/logs/adapter.log" 2>&1 &
fi
for stage in "${stages[@]}"; do
  [ "$stage" != build ] || continue
  # After a failed build, a stage would test what an earlier one left.
  if [ $built = 0 ]; then run_stage "$stage"; else note "$stage" "not run" 0; fi
done

echo
note total "$([ $status = 0 ] && echo passed || echo FAILED)" $SECONDS
printf '%s\n' "${rows[@]}"
exit $status
