import subprocess
from pathlib import Path

from harness import TESTS


def test_a_program_builds_against_the_installed_library():
    Path("CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.22)
        project(user CXX)
        find_package(whynan 0.1 REQUIRED)
        add_executable(user user.cc)
        target_link_libraries(user whynan::whynan)
    """)
    Path("user.cc").write_text("""
        #include <cmath>
        #include <cstdio>
        #include <whynan/debug_ops/op_spec.h>
        #include <whynan/debug_ops/ops.h>
        #include <whynan/formats/tensorboard/event_file.h>
        #include <whynan/formats/tensorboard/summary.h>
        #include <whynan/formats/tfdbg/v2_reader.h>
        #include <whynan/health/scan.h>
        int main() {
          const float values[] = {1, NAN, 4};
          const whynan::Shape shape = {3};
          const whynan::Health health = whynan::summarize({values, whynan::DType::kFloat32, shape});
          std::printf("%ld %g", health.nan, health.mean);
          const auto tensor = whynan::tf::Tensor::borrow({values, whynan::DType::kFloat32, shape});
          whynan::tfdbg::nan_count(tensor, {.sinks = {whynan::tfdbg::sink_for("file://dump")}});
          std::printf(" %s", whynan::tfdbg::read_v1_dump("dump").tensors.at(0).key.text().c_str());
        }
    """)
    prefix = Path("prefix").absolute()
    for arguments in (
        ["--install", TESTS.parent / "build/dev", "--component", "library", "--prefix", prefix],
        ["-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", "build"],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    assert subprocess.check_output("build/user") == b"1 2.5 tensor:0:DebugNanCount"
