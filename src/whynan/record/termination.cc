#include "whynan/record/termination.h"

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

namespace whynan {
namespace {

sem_t signalled;
std::atomic<pid_t> listener = 0;  // the process that has the thread; its forked children do not

void die() {
  std::signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

void on_termination(int /*signal*/) {
  struct sigaction current {};
  sigaction(SIGTERM, nullptr, &current);
  // A later handler may call the one before it, but never the default.
  if (current.sa_handler != on_termination) return;
  if (listener == getpid()) {
    sem_post(&signalled);
  } else {
    die();
  }
}

}  // namespace

void before_termination(void (*save)()) {
  struct sigaction action {};
  sigaction(SIGTERM, nullptr, &action);
  if ((action.sa_handler != SIG_DFL && action.sa_handler != on_termination) || listener == getpid()) return;
  sem_init(&signalled, 0, 0);
  std::thread([save] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);  // the program's signals are for its own threads
    while (sem_wait(&signalled) != 0) continue;
    try {
      save();
    } catch (const std::exception&) {  // the signal must end the process whatever happens
    }
    die();
  }).detach();
  listener = getpid();
  action.sa_handler = on_termination;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace whynan
