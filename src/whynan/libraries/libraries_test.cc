#include "whynan/libraries/libraries.h"

#include <gtest/gtest.h>

#include "whynan/base/error.h"
#include "whynan/libraries/launches.h"

namespace whynan {
namespace {

using enum LibraryRole;

std::string installed(const std::string& path) { return "/env/lib/python3.11/site-packages/" + path; }

struct Installed : Libraries {
  Installed() { add_installation(installed("")); }
};

TEST(Libraries, AnEntryNeedsItsPackageFileAndFunction) {
  const Installed libraries;
  EXPECT_TRUE(
      libraries.has_role(kDryRun, installed("torch/distributed/pipelining/a.py"), "_shape_inference"));
  EXPECT_FALSE(libraries.has_role(kDryRun, installed("torch/distributed/pipelining/a.py"), "forward"));
  EXPECT_FALSE(libraries.has_role(kDryRun, installed("torch/fx/a.py"), "_shape_inference"));
  EXPECT_FALSE(
      libraries.has_role(kDryRun, installed("mine/distributed/pipelining/a.py"), "_shape_inference"));
  EXPECT_TRUE(libraries.has_role(kOptimizer, installed("optax/_src/transform.py"), "update_fn"));
  EXPECT_FALSE(libraries.has_role(kOptimizer, installed("optax/losses/_regression.py"), "l2_loss"));
}

TEST(Libraries, TheUsersNamesGiveNoRole) {
  const Installed libraries;
  for (const std::string& file :
       {std::string("/home/u/optax/_src/a.py"), std::string("/home/u/keras/optimizers/a.py"),
        std::string("/home/u/torch/optim/a.py"), installed("mine/optax/_src/a.py")}) {
    EXPECT_FALSE(libraries.has_role(kOptimizer, file, "update")) << file;
    EXPECT_FALSE(libraries.has_role(kLoader, file, "load")) << file;
  }
}

TEST(Libraries, InstalledCodeIsToldFromTheUsers) {
  const Installed libraries;
  for (const std::string& file : {installed("six.py"), std::string("<frozen os>")})
    EXPECT_TRUE(libraries.is_library(file)) << file;
  for (const char* file : {"/home/u/site-packages/a.py", "/home/u/lib/python3.12/a.py", "<string>"})
    EXPECT_FALSE(libraries.is_library(file)) << file;
}

TEST(Libraries, AFrameworkIsKnownWhereverItWasFound) {
  Installed libraries;
  libraries.locate("torch", "/src/pytorch/torch");
  EXPECT_TRUE(libraries.is_library("/src/pytorch/torch/optim/adam.py"));
  EXPECT_TRUE(libraries.has_role(kOptimizer, "/src/pytorch/torch/optim/adam.py", "step"));
  EXPECT_FALSE(libraries.is_library("/src/pytorch/torch_demo/optim/adam.py"));
}

TEST(Libraries, ACommandThatSendsAProgramElsewhereIsAGap) {
  Libraries libraries;
  libraries.use_project_entries(
      parse_library_entries("libraries = [{role = 'launcher', commands = 'lab send'}]"));
  const auto is_gap = [&](const char* line) {
    return !gap_in_command(libraries, {"sh", "-c", line}, "").empty();
  };
  for (const char* line :
       {"ssh a 'cd b; python3.12 -m c'", "true && sudo -u a /bin/docker -D run b c.py",
        "A=1 sbatch --wrap=\"torchrun a\"", "bash -c 'srun python'", "lab send a.py", "docker run image",
        "docker run image ls", "docker compose up", "ssh a ./train.sh", "ssh -p 22 a < job", "ssh a",
        "ssh -l ls a train", "ssh a 'ls; ./train'", "ssh a 'echo \"$(train)\"'", "cat job | sbatch",
        "srun -N 2 train ls", "timeout 5 docker exec box train", "srun train --help"})
    EXPECT_TRUE(is_gap(line)) << line;
  for (const char* line : {"ssh a nvidia-smi; python b.py",
                           "rsync -e ssh a.py b:",
                           "docker cp a.py b:",
                           "",
                           "'",
                           "echo 'a; ssh b python' # ; ssh b python",
                           "srun whynan run a.py",
                           "lab list a.py",
                           "docker ps",
                           "squeue",
                           "sbatch --version",
                           "docker run --help",
                           "ssh -V",
                           "ssh -fNL 1:a:2 b",
                           "which ssh",
                           "sudo apt install ssh",
                           "ssh -o SendEnv=GIT_PROTOCOL a \"git-upload-pack 'b'\"",
                           "ssh -l u a rsync --server . b",
                           "ssh -oBatchMode=yes -s -- a sftp",
                           "ssh a 'cd b && ls 2>&1 | wc'",
                           "srun -N 2 hostname",
                           "kubectl exec a -- ls"})
    EXPECT_FALSE(is_gap(line)) << line;
}

TEST(Libraries, AProjectAddsEntries) {
  Installed libraries;
  libraries.use_project_entries(
      parse_library_entries("libraries = [{role = 'optimizer', package = 'lion'}]"));
  EXPECT_TRUE(libraries.has_role(kOptimizer, installed("lion/core.py"), "step"));
  EXPECT_TRUE(libraries.has_role(kOptimizer, "/home/u/lion.py", "step"));
  EXPECT_FALSE(libraries.has_role(kOptimizer, "/no/such/lion/train.py", "step"));  // no __init__.py
  EXPECT_TRUE(libraries.has_role(kOptimizer, installed("torch/optim/adam.py"), "step"));
  libraries.use_project_entries({});
  EXPECT_FALSE(libraries.has_role(kOptimizer, installed("lion/core.py"), "step"));
}

TEST(Libraries, BadTextIsAnError) {
  for (const char* text : {"", "libraries = [", "libraries = [1]", "libraries = [{role = 'loader'}]"})
    EXPECT_THROW(parse_library_entries(text), Error) << text;
}

}  // namespace
}  // namespace whynan
